// Runs a call that may block in libuv's thread pool.
#pragma once

#include <napi.h>

namespace shardwire {

// Resolves with `describe(env, work())`.
template <typename Work, typename Describe>
Napi::Value InBackground(Napi::Env env, Work work, Describe describe) {
  struct Worker : Napi::AsyncWorker {
    Worker(Napi::Env env, Work work, Describe describe)
        : AsyncWorker(env, "shardwire"), work(work), describe(describe), done(env) {}
    void Execute() override { result = work(); }
    void OnOK() override { done.Resolve(describe(Env(), result)); }
    Work work;
    Describe describe;
    Napi::Promise::Deferred done;
    std::invoke_result_t<Work> result;
  };
  auto* worker = new Worker(env, work, describe);
  worker->Queue();
  return worker->done.Promise();
}

}  // namespace shardwire
