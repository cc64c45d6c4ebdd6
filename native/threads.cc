// The clock, the scheduler, memory fences, and counters whose increments a thread's exit undoes.
#include <linux/membarrier.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <uv.h>

#include <algorithm>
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

Share ShareOf(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const Span<int32_t> words = args.Words(0);
  const size_t index = args.Index(1);
  args.Require(index < words.length, "index outside its array");
  return {words.data + index, static_cast<int32_t>(args.Size(2)),
          static_cast<int32_t>(args.Size(3))};
}

Napi::Value TakeShare(const Napi::CallbackInfo& info) {
  const Share share = ShareOf(info);
  const bool taken = share.Change(1, Arguments(info).Index(4));
  if (taken) OwnedBy(info.Env()).shares.push_back(share);
  return Napi::Boolean::New(info.Env(), taken);
}

Napi::Value ReturnShare(const Napi::CallbackInfo& info) {
  const Share share = ShareOf(info);
  std::vector<Share>& shares = OwnedBy(info.Env()).shares;
  const auto found = std::find_if(shares.begin(), shares.end(),
                                  [&](const Share& held) { return held.word == share.word; });
  Arguments(info).Require(found != shares.end(), "no such share");
  shares.erase(found);
  return Napi::Boolean::New(info.Env(), share.Change(-1, 0));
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
  Export<TakeShare>(exports, "takeShare");
  Export<ReturnShare>(exports, "returnShare");
  Export<NowUs>(exports, "nowUs");
  Export<YieldCore>(exports, "yieldCore");
}

}  // namespace shardwire
