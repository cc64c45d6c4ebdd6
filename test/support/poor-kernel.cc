// Loaded with LD_PRELOAD, it gives UDP sockets the fault that FAULT names, and makes the file
// SIGNAL when that strikes.
#include <dlfcn.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/udp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

static bool Strikes(const char* fault) {
  if (std::strcmp(std::getenv("FAULT"), fault) != 0) return false;
  close(creat(std::getenv("SIGNAL"), 0600));
  return true;
}

static int Fail(int error) {
  errno = error;
  return -1;
}

extern "C" int sendmmsg(int fd, mmsghdr* messages, unsigned count, int flags) {
  static const auto real = reinterpret_cast<decltype(&sendmmsg)>(dlsym(RTLD_NEXT, "sendmmsg"));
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
  static const auto real = reinterpret_cast<decltype(&getsockopt)>(dlsym(RTLD_NEXT, "getsockopt"));
  const int result = real(fd, level, name, value, length);
  // Loopback's own MTU would leave nothing to cut.
  if (level == IPPROTO_IP && name == IP_MTU) *static_cast<int*>(value) = 1500;
  return result;
}

extern "C" int setsockopt(int fd, int level, int name, const void* value, socklen_t length) {
  static const auto real = reinterpret_cast<decltype(&setsockopt)>(dlsym(RTLD_NEXT, "setsockopt"));
  static const int kHalfOfGranted = 212'992 / 2;
  if (level == SOL_UDP && name == UDP_GRO && Strikes("no GRO")) return Fail(ENOPROTOOPT);
  if (level == SOL_SOCKET && name == SO_RCVBUF && Strikes("small buffer")) value = &kHalfOfGranted;
  return real(fd, level, name, value, length);
}
