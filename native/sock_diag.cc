// Who owns the other end of a TCP connection within this network namespace. See sock_diag(7).
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>

#include "addon.h"

namespace shardwire {
namespace {

// In every namespace. The lookup then finds a socket that is bound to no device, or to this one.
constexpr uint32_t kLoopbackIndex = 1;

// An IPv4 address is kept v4-mapped, since the two ends of one connection may differ in family.
struct Endpoint {
  Endpoint() = default;
  Endpoint(int family, const void* bytes, uint16_t network_port) : port(network_port) {
    if (family == AF_INET6) {
      std::memcpy(&address, bytes, sizeof address);
    } else {
      address.s6_addr[10] = address.s6_addr[11] = 0xff;
      std::memcpy(address.s6_addr + 12, bytes, sizeof(in_addr));
    }
  }
  bool IsV4() const { return IN6_IS_ADDR_V4MAPPED(&address); }
  void CopyAddress(void* into) const {
    const size_t skipped = IsV4() ? 12 : 0;
    std::memcpy(into, address.s6_addr + skipped, sizeof address - skipped);
  }
  bool operator==(const Endpoint& other) const {
    return port == other.port && IN6_ARE_ADDR_EQUAL(&address, &other.address);
  }
  in6_addr address{};
  uint16_t port = 0;
};

// These functions return 0 or an errno.

template <typename GetName>
int ReadEndpoint(GetName get_name, int fd, Endpoint& endpoint) {
  union {
    sockaddr_in6 v6;
    sockaddr_in v4;
    sockaddr any;
  } name{};
  socklen_t length = sizeof name;
  if (get_name(fd, &name.any, &length) < 0) return errno;
  if (name.any.sa_family == AF_INET && length == sizeof name.v4) {
    endpoint = {AF_INET, &name.v4.sin_addr, name.v4.sin_port};
  } else if (name.any.sa_family == AF_INET6 && length == sizeof name.v6) {
    endpoint = {AF_INET6, &name.v6.sin6_addr, name.v6.sin6_port};
  } else {
    return EAFNOSUPPORT;
  }
  return 0;
}

// Without NLM_F_DUMP this is one lookup in a hash table, and the kernel answers before send
// returns.
int LookUp(int netlink, const Endpoint& source, const Endpoint& destination, inet_diag_msg& found) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{};
  request.header.nlmsg_len = sizeof request;
  request.header.nlmsg_type = SOCK_DIAG_BY_FAMILY;
  request.header.nlmsg_flags = NLM_F_REQUEST;
  request.body.sdiag_family = source.IsV4() ? AF_INET : AF_INET6;
  request.body.sdiag_protocol = IPPROTO_TCP;
  request.body.idiag_states = 1 << TCP_ESTABLISHED;
  inet_diag_sockid& id = request.body.id;
  id.idiag_sport = source.port;
  id.idiag_dport = destination.port;
  source.CopyAddress(id.idiag_src);
  destination.CopyAddress(id.idiag_dst);
  id.idiag_if = kLoopbackIndex;
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;
  if (Uninterrupted([&] { return write(netlink, &request, sizeof request); }) < 0) return errno;

  // The attributes that follow are cut off.
  struct {
    nlmsghdr header;
    union {
      inet_diag_msg socket;
      int error;
    };
  } reply{};
  sockaddr_nl sender{};
  socklen_t sender_length = sizeof sender;
  const ssize_t length = Uninterrupted([&] {
    return recvfrom(netlink, &reply, sizeof reply, MSG_DONTWAIT,
                    reinterpret_cast<sockaddr*>(&sender), &sender_length);
  });
  if (length < 0) return errno;
  if (sender.nl_pid != 0 || static_cast<size_t>(length) < NLMSG_LENGTH(sizeof reply.error)) {
    return EPROTO;
  }
  if (reply.header.nlmsg_type == NLMSG_ERROR) return reply.error < 0 ? -reply.error : EPROTO;
  if (reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY || length != sizeof reply) return EPROTO;
  found = reply.socket;
  return 0;
}

int FindOwner(int fd, uint32_t& uid) {
  Endpoint own, peer;
  if (const int error = ReadEndpoint(getsockname, fd, own)) return error;
  if (const int error = ReadEndpoint(getpeername, fd, peer)) return error;

  const int netlink = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
  if (netlink < 0) return errno;
  inet_diag_msg found{};
  const int error = LookUp(netlink, peer, own, found);
  close(netlink);
  if (error) return error;

  // For want of an exact match, the kernel gives a socket that listens on the peer's port.
  const inet_diag_sockid& id = found.id;
  if (!(Endpoint(found.idiag_family, id.idiag_src, id.idiag_sport) == peer &&
        Endpoint(found.idiag_family, id.idiag_dst, id.idiag_dport) == own)) {
    return ENOENT;
  }
  // A socket that was closed has no inode, and may show uid 0.
  if (found.idiag_state != TCP_ESTABLISHED || found.idiag_inode == 0) return ENOTCONN;

  // Had this connection ended, its addresses and ports could have been another's by now.
  tcp_info state{};
  socklen_t length = sizeof state;
  if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &state, &length) < 0) return errno;
  if (state.tcpi_state != TCP_ESTABLISHED) return ENOTCONN;
  uid = found.idiag_uid;
  return 0;
}

// Not through Arguments::Result, since a uid takes all of 32 bits.
Napi::Value TcpPeerUid(const Napi::CallbackInfo& info) {
  uint32_t uid = 0;
  const int error = FindOwner(Arguments(info).Index(0), uid);
  return Napi::Number::New(info.Env(), error ? -error : static_cast<double>(uid));
}

}  // namespace

void ExportSockDiag(Napi::Object exports) { Export<TcpPeerUid>(exports, "tcpPeerUid"); }

}  // namespace shardwire
