// UDP sockets that take their addresses from a TCP socket, and move many datagrams in one call.
#include <netinet/in.h>
#include <netinet/udp.h>
#include <sys/socket.h>

#include <cstring>

#include "addon.h"

// glibc 2.28 lacks these.
#ifndef UDP_SEGMENT
#define UDP_SEGMENT 103
#endif
#ifndef UDP_GRO
#define UDP_GRO 104
#endif

namespace shardwire {
namespace {

constexpr size_t kMaxMessages = 64;
// The kernel silently caps it at net.core.rmem_max and wmem_max.
constexpr int kWantedBufferBytes = 16 << 20;
constexpr int kIpv4Headers = 20 + 8, kIpv6Headers = 40 + 8;

struct Address {
  // `name` is getsockname or getpeername.
  template <typename Name>
  bool Read(int fd, Name name) {
    return name(fd, &any, &length) == 0;
  }
  bool IsIpv6() const { return any.sa_family == AF_INET6; }
  in_port_t& Port() { return IsIpv6() ? v6.sin6_port : v4.sin_port; }

  union {
    sockaddr_in6 v6{};
    sockaddr_in v4;
    sockaddr any;
  };
  socklen_t length = sizeof v6;
};

int SetOption(int fd, int level, int name, int value) {
  return setsockopt(fd, level, name, &value, sizeof value);
}

int GetOption(int fd, int level, int name) {
  int value = 0;
  socklen_t length = sizeof value;
  return getsockopt(fd, level, name, &value, &length) < 0 ? -1 : value;
}

Napi::Value CreateDatagrams(const Napi::CallbackInfo& info) {
  Arguments args(info);
  Address own;
  if (!own.Read(args.Index(0), getsockname)) return args.Result(-1);
  const int fd = socket(own.any.sa_family, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (fd < 0) return args.Result(-1);
  SetOption(fd, SOL_SOCKET, SO_RCVBUF, kWantedBufferBytes);
  SetOption(fd, SOL_SOCKET, SO_SNDBUF, kWantedBufferBytes);
  // Nothing is fragmented, so a probe that arrives has fitted.
  SetOption(fd, IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_PROBE);
  if (own.IsIpv6()) {
    SetOption(fd, IPPROTO_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_PROBE);
    SetOption(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  }
  return args.NewDescriptor(fd);
}

Napi::Value BindLike(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const int fd = args.Index(0), port = args.Index(3);
  args.Require(port <= UINT16_MAX, "no such port");
  Address own;
  if (!own.Read(args.Index(1), getsockname)) return args.Result(-1);
  if (args.Flag(2)) {
    SetOption(fd, SOL_SOCKET, SO_REUSEPORT, 1);
    if (port != 0) own.Port() = htons(port);
  } else {
    own.Port() = 0;
  }
  return args.Result(bind(fd, &own.any, own.length));
}

Napi::Value ConnectLike(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const int fd = args.Index(0), port = args.Index(2);
  args.Require(port <= UINT16_MAX, "no such port");
  Address peer;
  if (!peer.Read(args.Index(1), getpeername)) return args.Result(-1);
  if (port != 0) peer.Port() = htons(port);
  // Where it is refused, datagrams come one by one.
  SetOption(fd, SOL_UDP, UDP_GRO, 1);
  return args.Result(connect(fd, &peer.any, peer.length));
}

Napi::Value ReceiveBufferBytes(const Napi::CallbackInfo& info) {
  Arguments args(info);
  return args.Result(GetOption(args.Index(0), SOL_SOCKET, SO_RCVBUF));
}

Napi::Value MaxDatagram(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const int fd = args.Index(0);
  Address peer;
  if (!peer.Read(fd, getpeername)) return args.Result(-1);
  const int mtu =
      peer.IsIpv6() ? GetOption(fd, IPPROTO_IPV6, IPV6_MTU) : GetOption(fd, IPPROTO_IP, IP_MTU);
  const bool travels_as_ipv6 = peer.IsIpv6() && !IN6_IS_ADDR_V4MAPPED(&peer.v6.sin6_addr);
  return args.Result(mtu < 0 ? -1 : mtu - (travels_as_ipv6 ? kIpv6Headers : kIpv4Headers));
}

// Where JavaScript keeps an address: a sockaddr, and zeros behind it.
uint8_t* AddressBytes(const Arguments& args, size_t position) {
  return args.Within(args.Bytes(position), 0, sizeof(sockaddr_in6));
}

Address AddressFrom(const Arguments& args, size_t position) {
  Address address;
  std::memcpy(&address.v6, AddressBytes(args, position), sizeof address.v6);
  if (!address.IsIpv6()) address.length = sizeof address.v4;
  return address;
}

Napi::Value ReceiveFrom(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const int fd = args.Index(0);
  const Span<uint8_t> bytes = args.Bytes(1);
  uint8_t* from = AddressBytes(args, 2);
  Address sender;
  const ssize_t count = Uninterrupted([&] {
    return recvfrom(fd, bytes.data, bytes.length, MSG_DONTWAIT | MSG_TRUNC, &sender.any,
                    &sender.length);
  });
  std::memcpy(from, &sender.v6, sizeof sender.v6);
  return args.Result(count);
}

Napi::Value SendTo(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const int fd = args.Index(0);
  const Span<uint8_t> bytes = args.Bytes(1);
  const Address to = AddressFrom(args, 2);
  return args.Result(Uninterrupted(
      [&] { return sendto(fd, bytes.data, bytes.length, MSG_DONTWAIT, &to.any, to.length); }));
}

Napi::Value ConnectTo(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const Address to = AddressFrom(args, 1);
  return args.Result(connect(args.Index(0), &to.any, to.length));
}

Napi::Value PeerAddress(const Napi::CallbackInfo& info) {
  Arguments args(info);
  uint8_t* bytes = AddressBytes(args, 1);
  Address peer;
  if (!peer.Read(args.Index(0), getpeername)) return args.Result(-1);
  std::memcpy(bytes, &peer.v6, sizeof peer.v6);
  return args.Result(0);
}

// The arguments of sendmmsg and recvmmsg, each with room for a segment size.
struct Messages {
  msghdr& Prepare(size_t i, uint8_t* bytes, size_t length, size_t control_length) {
    parts[i] = {bytes, length};
    headers[i] = {};
    headers[i].msg_hdr.msg_iov = &parts[i];
    headers[i].msg_hdr.msg_iovlen = 1;
    headers[i].msg_hdr.msg_control = controls[i];
    headers[i].msg_hdr.msg_controllen = control_length;
    return headers[i].msg_hdr;
  }
  mmsghdr headers[kMaxMessages];
  iovec parts[kMaxMessages];
  alignas(cmsghdr) char controls[kMaxMessages][CMSG_SPACE(sizeof(int))];
};

Napi::Value SendTrains(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const int fd = args.Index(0);
  const Span<uint8_t> bytes = args.Bytes(1);
  const Span<int32_t> trains = args.Words(2);
  const size_t first = args.Index(3), count = args.Index(4);
  args.Require(count <= kMaxMessages && first + count <= trains.length / 3, "too many trains");
  Messages messages;
  for (size_t i = 0; i < count; i++) {
    const int32_t* train = trains.data + 3 * (first + i);
    const uint32_t offset = train[0], length = train[1];
    const uint16_t segment = train[2];
    const size_t control_length = segment < length ? CMSG_SPACE(sizeof segment) : 0;
    msghdr& message =
        messages.Prepare(i, args.Within(bytes, offset, length), length, control_length);
    if (cmsghdr* header = CMSG_FIRSTHDR(&message)) {
      header->cmsg_level = SOL_UDP;
      header->cmsg_type = UDP_SEGMENT;
      header->cmsg_len = CMSG_LEN(sizeof segment);
      std::memcpy(CMSG_DATA(header), &segment, sizeof segment);
    }
  }
  return args.Result(
      Uninterrupted([&] { return sendmmsg(fd, messages.headers, count, MSG_DONTWAIT); }));
}

Napi::Value ReceiveTrains(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const int fd = args.Index(0);
  const Span<uint8_t> bytes = args.Bytes(1);
  const Span<int32_t> sizes = args.Words(2);
  const size_t slot = args.Index(3), max_trains = args.Index(4);
  args.Require(max_trains <= kMaxMessages && max_trains <= sizes.length / 2, "too many trains");
  Messages messages;
  for (size_t i = 0; i < max_trains; i++) {
    messages.Prepare(i, args.Within(bytes, i * slot, slot), slot, sizeof messages.controls[i]);
  }
  const int count = Uninterrupted(
      [&] { return recvmmsg(fd, messages.headers, max_trains, MSG_DONTWAIT, nullptr); });
  for (int i = 0; i < count; i++) {
    int32_t* size = sizes.data + 2 * i;
    size[0] = size[1] = messages.headers[i].msg_len;
    const cmsghdr* header = CMSG_FIRSTHDR(&messages.headers[i].msg_hdr);
    if (header && header->cmsg_level == SOL_UDP && header->cmsg_type == UDP_GRO) {
      std::memcpy(&size[1], CMSG_DATA(header), sizeof size[1]);
    }
  }
  return args.Result(count);
}

}  // namespace

void ExportDatagrams(Napi::Object exports) {
  Export<CreateDatagrams>(exports, "createDatagrams");
  Export<BindLike>(exports, "bindLike");
  Export<ConnectLike>(exports, "connectLike");
  Export<ReceiveBufferBytes>(exports, "receiveBufferBytes");
  Export<MaxDatagram>(exports, "maxDatagram");
  Export<ReceiveFrom>(exports, "receiveFrom");
  Export<SendTo>(exports, "sendTo");
  Export<ConnectTo>(exports, "connectTo");
  Export<PeerAddress>(exports, "peerAddress");
  Export<SendTrains>(exports, "sendTrains");
  Export<ReceiveTrains>(exports, "receiveTrains");
}

}  // namespace shardwire
