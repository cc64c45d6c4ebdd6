// Descriptors, and the ways to wait on them: doorbells (eventfd), timers (timerfd) and epoll.
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>

#include "addon.h"

namespace shardwire {
namespace {

constexpr size_t kMaxEvents = 256;
constexpr int32_t kReadable = 1, kWritable = 2, kHungUp = 4;

void Close(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const int fd = args.Index(0);
  args.Require(OwnedBy(info.Env()).descriptors.erase(fd) == 1, "not this thread's descriptor");
  close(fd);
}

Napi::Value Duplicate(const Napi::CallbackInfo& info) {
  Arguments args(info);
  return args.NewDescriptor(fcntl(args.Index(0), F_DUPFD_CLOEXEC, 0));
}

Napi::Value DescriptorLimit(const Napi::CallbackInfo& info) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return Napi::Number::New(info.Env(), static_cast<double>(limit.rlim_cur));
}

Napi::Value CreateDoorbell(const Napi::CallbackInfo& info) {
  return Arguments(info).NewDescriptor(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
}

// These two never wait and allocate nothing. They fail only if the doorbell is in that state
// already.
void RingDoorbell(const Napi::CallbackInfo& info) { eventfd_write(Arguments(info).Index(0), 1); }

void ClearDoorbell(const Napi::CallbackInfo& info) {
  eventfd_t rings;
  eventfd_read(Arguments(info).Index(0), &rings);
}

Napi::Value CreateTimer(const Napi::CallbackInfo& info) {
  return Arguments(info).NewDescriptor(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));
}

Napi::Value SetTimer(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const int32_t us = args.Index(1);
  const itimerspec once{{0, 0}, {us / 1'000'000, us % 1'000'000 * 1000}};
  return args.Result(timerfd_settime(args.Index(0), 0, &once, nullptr));
}

Napi::Value CreatePoller(const Napi::CallbackInfo& info) {
  return Arguments(info).NewDescriptor(epoll_create1(EPOLL_CLOEXEC));
}

Napi::Value AddToPoller(const Napi::CallbackInfo& info) {
  Arguments args(info);
  epoll_event event{};
  event.events = EPOLLET | EPOLLIN | EPOLLRDHUP;
  if (args.Flag(3)) event.events |= EPOLLOUT;
  event.data.u32 = args.Index(2);
  return args.Result(epoll_ctl(args.Index(0), EPOLL_CTL_ADD, args.Index(1), &event));
}

void RemoveFromPoller(const Napi::CallbackInfo& info) {
  Arguments args(info);
  epoll_ctl(args.Index(0), EPOLL_CTL_DEL, args.Index(1), nullptr);
}

Napi::Value SetGate(const Napi::CallbackInfo& info) {
  Arguments args(info);
  epoll_event event{};
  if (args.Flag(2)) event.events = EPOLLIN;
  return args.Result(epoll_ctl(args.Index(0), EPOLL_CTL_MOD, args.Index(1), &event));
}

Napi::Value Poll(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const int poller = args.Index(0);
  const Span<int32_t> out = args.Words(1);
  const int room = static_cast<int>(std::min(out.length / 2, kMaxEvents));
  epoll_event events[kMaxEvents];
  const int count = Uninterrupted([&] { return epoll_wait(poller, events, room, 0); });
  for (int i = 0; i < count; i++) {
    const uint32_t happened = events[i].events;
    int32_t flags = 0;
    if (happened & EPOLLIN) flags |= kReadable;
    if (happened & EPOLLOUT) flags |= kWritable;
    if (happened & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) flags |= kHungUp | kReadable | kWritable;
    out.data[2 * i] = static_cast<int32_t>(events[i].data.u32);
    out.data[2 * i + 1] = flags;
  }
  return args.Result(count);
}

}  // namespace

void ExportDescriptors(Napi::Object exports) {
  Export<Close>(exports, "close");
  Export<Duplicate>(exports, "duplicate");
  Export<DescriptorLimit>(exports, "descriptorLimit");
  Export<CreateDoorbell>(exports, "createDoorbell");
  Export<RingDoorbell>(exports, "ringDoorbell");
  Export<ClearDoorbell>(exports, "clearDoorbell");
  Export<CreateTimer>(exports, "createTimer");
  Export<SetTimer>(exports, "setTimer");
  Export<CreatePoller>(exports, "createPoller");
  Export<AddToPoller>(exports, "addToPoller");
  Export<RemoveFromPoller>(exports, "removeFromPoller");
  Export<SetGate>(exports, "setGate");
  Export<Poll>(exports, "poll");
}

}  // namespace shardwire
