// One-to-many SCTP sockets, with the kernel's header alone.
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>
// After those, whose types it uses.
#include <linux/sctp.h>

#include <algorithm>
#include <cstring>

#include "addon.h"

namespace shardwire {
namespace {

constexpr int kBufferBytes = 1 << 20;
constexpr int kBacklog = 4096;
// As TCP has them. The defaults wait seconds for a lost packet.
constexpr uint32_t kFirstRtoMs = 250, kMinRtoMs = 200, kMaxRtoMs = 60000;
constexpr uint16_t kDefaultRetries = 10;
constexpr int32_t kData = 0, kUp = 1, kDown = 2;

template <typename T>
bool Set(int fd, int level, int name, const T& value) {
  return setsockopt(fd, level, name, &value, sizeof value) == 0;
}

void SetRetries(int fd, sctp_assoc_t association, uint16_t count) {
  Set(fd, IPPROTO_SCTP, SCTP_ASSOCINFO, sctp_assocparams{association, count, 0, 0, 0, 0});
}

Napi::Value CreateSctp(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const uint16_t streams = args.Index(1);
  int family = 0;
  socklen_t length = sizeof family;
  if (getsockopt(args.Index(0), SOL_SOCKET, SO_DOMAIN, &family, &length) < 0)
    return args.Result(-1);
  const int fd = socket(family, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, IPPROTO_SCTP);
  if (fd < 0) return args.Result(-1);
  sctp_event_subscribe events{};
  events.sctp_association_event = 1;
  // Later kernels have made the structure longer, and earlier ones refuse that.
  if (setsockopt(fd, IPPROTO_SCTP, SCTP_EVENTS, &events, 2) < 0 ||
      !Set(fd, IPPROTO_SCTP, SCTP_INITMSG, sctp_initmsg{streams, streams, 0, 0}) ||
      !Set(fd, IPPROTO_SCTP, SCTP_RECVRCVINFO, 1)) {
    const Napi::Value failure = args.Result(-1);
    close(fd);
    return failure;
  }
  // A link works without the rest.
  Set(fd, IPPROTO_SCTP, SCTP_RTOINFO, sctp_rtoinfo{0, kFirstRtoMs, 0, kMinRtoMs});
  Set(fd, IPPROTO_SCTP, SCTP_NODELAY, 1);
  Set(fd, SOL_SOCKET, SO_REUSEADDR, 1);
  Set(fd, SOL_SOCKET, SO_SNDBUF, kBufferBytes);
  Set(fd, SOL_SOCKET, SO_RCVBUF, kBufferBytes);
  if (family == AF_INET6) Set(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  return args.NewDescriptor(fd);
}

Napi::Value ListenSctp(const Napi::CallbackInfo& info) {
  Arguments args(info);
  return args.Result(listen(args.Index(0), kBacklog));
}

void LimitSctpBackOff(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const uint32_t max_ms = std::min<uint32_t>(args.Index(1), kMaxRtoMs);
  const uint32_t min_ms = std::min(kMinRtoMs, max_ms);
  Set(args.Index(0), IPPROTO_SCTP, SCTP_RTOINFO, sctp_rtoinfo{0, 0, max_ms, min_ms});
  // What a full reader drops counts as a failed try. Heartbeats tell whether the peer is there.
  SetRetries(args.Index(0), 0, UINT16_MAX);
}

Napi::Value PeelOff(const Napi::CallbackInfo& info) {
  Arguments args(info);
  sctp_peeloff_flags_arg_t wish{{args.Index(1), -1}, SOCK_NONBLOCK | SOCK_CLOEXEC};
  socklen_t length = sizeof wish;
  const int result =
      getsockopt(args.Index(0), IPPROTO_SCTP, SCTP_SOCKOPT_PEELOFF_FLAGS, &wish, &length);
  return args.NewDescriptor(result < 0 ? -1 : wish.p_arg.sd);
}

// By name, since musl has padding between the fields.
msghdr MessageOf(iovec* parts, size_t count, char* control, size_t control_length) {
  msghdr message{};
  message.msg_iov = parts;
  message.msg_iovlen = count;
  message.msg_control = control;
  message.msg_controllen = control_length;
  return message;
}

ssize_t Send(int fd, const sctp_sndinfo& how, iovec* parts, size_t count) {
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof how)]{};
  msghdr message = MessageOf(parts, count, control, sizeof control);
  cmsghdr* header = CMSG_FIRSTHDR(&message);
  header->cmsg_len = CMSG_LEN(sizeof how);
  header->cmsg_level = IPPROTO_SCTP;
  header->cmsg_type = SCTP_SNDINFO;
  std::memcpy(CMSG_DATA(header), &how, sizeof how);
  return Uninterrupted([&] { return sendmsg(fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL); });
}

Napi::Value SendSctp(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const Span<uint8_t> head = args.Bytes(2);
  const size_t length = args.Index(5);
  iovec parts[] = {{head.data, head.length},
                   {args.Within(args.Bytes(3), args.Size(4), length), length}};
  const sctp_sndinfo how{static_cast<uint16_t>(args.Index(1)), 0, 0, 0, 0};
  return args.Result(Send(args.Index(0), how, parts, 2));
}

Napi::Value EndAssociation(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const uint16_t flags = args.Flag(2) ? SCTP_ABORT : SCTP_EOF;
  // From here on only the kernel can give up on the peer.
  SetRetries(args.Index(0), args.Index(1), kDefaultRetries);
  return args.Result(Send(args.Index(0), {0, flags, 0, 0, args.Index(1)}, nullptr, 0));
}

Napi::Value ReceiveSctp(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const size_t length = args.Index(3);
  const Span<int32_t> about = args.Words(4);
  args.Require(about.length >= 2, "no room for an association");
  iovec part{args.Within(args.Bytes(1), args.Size(2), length), length};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(sctp_rcvinfo))];
  msghdr message = MessageOf(&part, 1, control, sizeof control);
  const int fd = args.Index(0);
  const ssize_t count = Uninterrupted([&] { return recvmsg(fd, &message, MSG_DONTWAIT); });
  if (count < 0) return args.Result(-1);
  if (message.msg_flags & MSG_NOTIFICATION) {
    sctp_assoc_change change{};
    const bool is_whole = static_cast<size_t>(count) >= sizeof change;
    if (is_whole) std::memcpy(&change, part.iov_base, sizeof change);
    about.data[0] = is_whole && change.sac_state == SCTP_COMM_UP ? kUp : kDown;
    about.data[1] = change.sac_assoc_id;
    return args.Result(0);
  }
  sctp_rcvinfo source{};
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message)) {
    std::memcpy(&source, CMSG_DATA(header), sizeof source);
  }
  about.data[0] = kData;
  about.data[1] = source.rcv_assoc_id;
  return args.Result(count);
}

Napi::Value SctpMetrics(const Napi::CallbackInfo& info) {
  sctp_status state{};
  socklen_t length = sizeof state;
  if (getsockopt(Arguments(info).Index(0), IPPROTO_SCTP, SCTP_STATUS, &state, &length) < 0)
    return {};
  const uint32_t congestion = state.sstat_primary.spinfo_cwnd;
  return NewPipe(info.Env(), 1000.0 * state.sstat_primary.spinfo_srtt,
                 std::min(congestion, state.sstat_rwnd));
}

}  // namespace

void ExportSctp(Napi::Object exports) {
  Export<SctpMetrics>(exports, "sctpMetrics");
  Export<CreateSctp>(exports, "createSctp");
  Export<ListenSctp>(exports, "listenSctp");
  Export<LimitSctpBackOff>(exports, "limitSctpBackOff");
  Export<PeelOff>(exports, "peelOff");
  Export<SendSctp>(exports, "sendSctp");
  Export<EndAssociation>(exports, "endAssociation");
  Export<ReceiveSctp>(exports, "receiveSctp");
}

}  // namespace shardwire
