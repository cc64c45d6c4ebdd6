// The clock, the scheduler and memory fences.
#include <linux/membarrier.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <uv.h>

#include <atomic>

#include "addon.h"

namespace shardwire {
namespace {

std::atomic<bool> can_fence{false};

bool Membarrier(int command) { return syscall(SYS_membarrier, command, 0, 0) == 0; }

void EnableFencing(const Napi::CallbackInfo&) {
  if (!can_fence && Membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)) can_fence = true;
}

Napi::Value CanFenceAllThreads(const Napi::CallbackInfo& info) {
  return Napi::Boolean::New(info.Env(), can_fence);
}

void FenceAllThreads(const Napi::CallbackInfo& info) {
  if (can_fence && !Membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) {
    throw Napi::Error::New(info.Env(), "membarrier failed with errno " + std::to_string(errno));
  }
}

Napi::Value NowUs(const Napi::CallbackInfo& info) {
  napi_value now = nullptr;
  napi_create_int32(info.Env(), static_cast<int32_t>(uv_hrtime() / 1000), &now);
  return {info.Env(), now};
}

void YieldCore(const Napi::CallbackInfo&) { sched_yield(); }

}  // namespace

void ExportThreads(Napi::Object exports) {
  Export<EnableFencing>(exports, "enableFencing");
  Export<CanFenceAllThreads>(exports, "canFenceAllThreads");
  Export<FenceAllThreads>(exports, "fenceAllThreads");
  Export<NowUs>(exports, "nowUs");
  Export<YieldCore>(exports, "yieldCore");
}

}  // namespace shardwire
