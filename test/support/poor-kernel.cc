// Loaded with LD_PRELOAD, it gives UDP sockets the fault that FAULT names, and makes the file
// SIGNAL when that strikes. It also fails the system calls that the file ORDER names at the time.
#include <dlfcn.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/udp.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>

static bool Strikes(const char* fault) {
  const char* wanted = std::getenv("FAULT");
  if (!wanted || std::strcmp(wanted, fault) != 0) return false;
  close(creat(std::getenv("SIGNAL"), 0600));
  return true;
}

static int Fail(int error) {
  errno = error;
  return -1;
}

// As poor-kernel.js has them.
enum Call { kSend = 1, kReceive, kLowerMark, kSetTimer };
struct Order {
  // Every `period`th such call fails, until `strikes` has reached `limit`.
  std::atomic<int> call, error, period, limit, calls, strikes;
};

static bool Fails(Call call) {
  static Order* const order = []() -> Order* {
    const char* path = std::getenv("ORDER");
    if (!path) return nullptr;
    return static_cast<Order*>(
        mmap(nullptr, sizeof(Order), PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0));
  }();
  if (!order || order->call != call || order->strikes >= order->limit) return false;
  if (order->calls++ % order->period != 0) return false;
  order->strikes++;
  errno = order->error;
  return true;
}

#define REAL(name) \
  static const auto real = reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

extern "C" ssize_t send(int fd, const void* bytes, size_t length, int flags) {
  REAL(send);
  return Fails(kSend) ? -1 : real(fd, bytes, length, flags);
}

// Node's own calls of this and the next have no MSG_DONTWAIT.
extern "C" ssize_t sendmsg(int fd, const msghdr* message, int flags) {
  REAL(sendmsg);
  return flags & MSG_DONTWAIT && Fails(kSend) ? -1 : real(fd, message, flags);
}

extern "C" ssize_t recvmsg(int fd, msghdr* message, int flags) {
  REAL(recvmsg);
  return flags & MSG_DONTWAIT && Fails(kReceive) ? -1 : real(fd, message, flags);
}

extern "C" ssize_t recv(int fd, void* bytes, size_t length, int flags) {
  REAL(recv);
  return Fails(kReceive) ? -1 : real(fd, bytes, length, flags);
}

extern "C" int recvmmsg(int fd, mmsghdr* messages, unsigned count, int flags, timespec* timeout) {
  REAL(recvmmsg);
  return Fails(kReceive) ? -1 : real(fd, messages, count, flags, timeout);
}

extern "C" int timerfd_settime(int fd, int flags, const itimerspec* time, itimerspec* earlier) {
  REAL(timerfd_settime);
  return Fails(kSetTimer) ? -1 : real(fd, flags, time, earlier);
}

extern "C" int sendmmsg(int fd, mmsghdr* messages, unsigned count, int flags) {
  REAL(sendmmsg);
  if (Fails(kSend)) return -1;
  static unsigned calls = 0;
  if (++calls % 3 == 0 && Strikes("EAGAIN")) return Fail(EAGAIN);
  unsigned plain = 0;
  while (plain < count && messages[plain].msg_hdr.msg_controllen == 0) plain++;
  if (plain > 0) return real(fd, messages, plain, flags);
  if (Strikes("GSO EIO")) return Fail(EIO);
  if (Strikes("GSO EINVAL")) return Fail(EINVAL);
  return real(fd, messages, count, flags);
}

extern "C" int getsockopt(int fd, int level, int name, void* value, socklen_t* length) {
  REAL(getsockopt);
  const int result = real(fd, level, name, value, length);
  // Loopback's own MTU would leave nothing to cut.
  if (level == IPPROTO_IP && name == IP_MTU) *static_cast<int*>(value) = 1500;
  return result;
}

extern "C" int setsockopt(int fd, int level, int name, const void* value, socklen_t length) {
  REAL(setsockopt);
  if (level == SOL_SOCKET && name == SO_RCVLOWAT && *static_cast<const int*>(value) == 1 &&
      Fails(kLowerMark))
    return -1;
  static const int kHalfOfGranted = 212'992 / 2;
  if (level == SOL_UDP && name == UDP_GRO && Strikes("no GRO")) return Fail(ENOPROTOOPT);
  if (level == SOL_SOCKET && name == SO_RCVBUF && Strikes("small buffer")) value = &kHalfOfGranted;
  return real(fd, level, name, value, length);
}
