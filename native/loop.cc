// Runs a JavaScript function over and over from libuv. Promises settle between two calls, which a
// loop in JavaScript cannot arrange, and a call costs a tenth of a setImmediate.
#include <uv.h>

#include <unordered_map>

#include "addon.h"

namespace shardwire {
namespace {

constexpr uint64_t kSliceNs = 1'000'000;
constexpr int kNoDescriptor = -1;

// Deletes itself once it has been closed and libuv has let go of its handles.
class LoopCore {
 public:
  LoopCore(Napi::Function turn, LoopCore** holder)
      : env_(turn.Env()),
        turn_(Napi::Persistent(turn)),
        receiver_(Napi::Persistent(Napi::Object::New(env_))),
        context_(env_, "shardwire", receiver_.Value()),
        holder_(holder) {
    napi_get_uv_event_loop(env_, &loop_);
    uv_prepare_init(loop_, &prepare_);
    uv_idle_init(loop_, &idle_);
    uv_async_init(loop_, &anchor_, nullptr);
    Adopt(&prepare_);
    Adopt(&idle_);
    Adopt(&anchor_);
    // A terminated worker runs no JavaScript, and aborts the process if a handle is still open.
    napi_add_async_cleanup_hook(
        env_,
        [](napi_async_cleanup_hook_handle, void* core) { static_cast<LoopCore*>(core)->Close(); },
        this, &cleanup_);
  }

  int Watch(int fd) {
    if (watched_.count(fd)) return 0;
    auto* poll = new uv_poll_t;
    if (const int failure = uv_poll_init(loop_, poll, fd)) {
      delete poll;
      return failure;
    }
    Adopt(poll);
    watched_[fd] = poll;
    return uv_poll_start(poll, UV_READABLE, [](uv_poll_t* ready, int, int) {
      uv_os_fd_t readable = kNoDescriptor;
      uv_fileno(Handle(ready), &readable);
      static_cast<LoopCore*>(ready->data)->RunSlice(readable);
    });
  }

  void Unwatch(int fd) {
    const auto found = watched_.find(fd);
    if (found == watched_.end()) return;
    CloseHandle(found->second);
    watched_.erase(found);
  }

  void Kick() {
    uv_prepare_start(&prepare_, [](uv_prepare_t* prepare) {
      static_cast<LoopCore*>(prepare->data)->RunSlice(kNoDescriptor);
    });
    // An active idle handle keeps libuv from blocking.
    uv_idle_start(&idle_, [](uv_idle_t*) {});
  }

  void KeepAlive(bool alive) { (alive ? uv_ref : uv_unref)(Handle(&anchor_)); }

  void Close() {
    if (!holder_) return;
    *holder_ = nullptr;
    holder_ = nullptr;
    while (!watched_.empty()) Unwatch(watched_.begin()->first);
    CloseHandle(&prepare_);
    CloseHandle(&idle_);
    CloseHandle(&anchor_);
  }

 private:
  template <typename T>
  static uv_handle_t* Handle(T* handle) {
    return reinterpret_cast<uv_handle_t*>(handle);
  }

  template <typename T>
  void Adopt(T* handle) {
    handle->data = this;
    uv_unref(Handle(handle));
    open_handles_++;
  }

  template <typename T>
  static void CloseHandle(T* handle) {
    uv_close(Handle(handle), [](uv_handle_t* closed) {
      auto* core = static_cast<LoopCore*>(closed->data);
      if (closed->type == UV_POLL) delete reinterpret_cast<uv_poll_t*>(closed);
      if (--core->open_handles_ > 0) return;
      const napi_async_cleanup_hook_handle cleanup = core->cleanup_;
      delete core;
      napi_remove_async_cleanup_hook(cleanup);
    });
  }

  void RunSlice(int readable) {
    uv_prepare_stop(&prepare_);
    uv_idle_stop(&idle_);
    const uint64_t end = uv_hrtime() + kSliceNs;
    bool again = Turn(readable, OthersWait());
    while (again && !OthersWait() && uv_hrtime() < end) again = Turn(kNoDescriptor, false);
    if (again) Kick();
  }

  // True when libuv has other work ready, such as an immediate.
  bool OthersWait() const { return uv_backend_timeout(loop_) == 0; }

  // Uses the C interface: the C++ one aborts when a call is cut short by a thread's termination.
  bool Turn(int readable, bool hurried) {
    napi_handle_scope scope;
    if (napi_open_handle_scope(env_, &scope) != napi_ok) return false;
    napi_value arguments[2], result;
    napi_create_int32(env_, readable, &arguments[0]);
    napi_get_boolean(env_, hurried, &arguments[1]);
    bool again = false, threw = false;
    if (napi_make_callback(env_, context_, receiver_.Value(), turn_.Value(), 2, arguments,
                           &result) == napi_ok) {
      napi_get_value_bool(env_, result, &again);
    } else if (napi_is_exception_pending(env_, &threw) == napi_ok && threw) {
      napi_get_and_clear_last_exception(env_, &result);
      again = napi_fatal_exception(env_, result) == napi_ok;
    }
    napi_close_handle_scope(env_, scope);
    return again && holder_;
  }

  Napi::Env env_;
  Napi::FunctionReference turn_;
  Napi::ObjectReference receiver_;
  Napi::AsyncContext context_;
  LoopCore** holder_;
  napi_async_cleanup_hook_handle cleanup_ = nullptr;
  uv_loop_t* loop_ = nullptr;
  uv_prepare_t prepare_;
  uv_idle_t idle_;
  uv_async_t anchor_;
  std::unordered_map<int, uv_poll_t*> watched_;
  int open_handles_ = 0;
};

// The JavaScript wrapper of a LoopCore, which may outlive it. Every method does nothing after
// `close`.
class Loop : public Napi::ObjectWrap<Loop> {
 public:
  explicit Loop(const Napi::CallbackInfo& info) : ObjectWrap(info) {
    Arguments(info).Require(info[0].IsFunction(), "a loop needs a function");
    core_ = new LoopCore(info[0].As<Napi::Function>(), &core_);
  }
  ~Loop() override {
    if (core_) core_->Close();
  }

  Napi::Value Watch(const Napi::CallbackInfo& info) {
    return Napi::Number::New(info.Env(), core_ ? core_->Watch(Arguments(info).Index(0)) : 0);
  }
  void Unwatch(const Napi::CallbackInfo& info) {
    if (core_) core_->Unwatch(Arguments(info).Index(0));
  }
  void Kick(const Napi::CallbackInfo&) {
    if (core_) core_->Kick();
  }
  void KeepAlive(const Napi::CallbackInfo& info) {
    if (core_) core_->KeepAlive(Arguments(info).Flag(0));
  }
  void Close(const Napi::CallbackInfo&) {
    if (core_) core_->Close();
  }

 private:
  LoopCore* core_ = nullptr;
};

}  // namespace

void ExportLoop(Napi::Object exports) {
  Export(exports, "Loop",
         Loop::DefineClass(exports.Env(), "Loop",
                           {Loop::InstanceMethod<&Loop::Watch>("watch"),
                            Loop::InstanceMethod<&Loop::Unwatch>("unwatch"),
                            Loop::InstanceMethod<&Loop::Kick>("kick"),
                            Loop::InstanceMethod<&Loop::KeepAlive>("keepAlive"),
                            Loop::InstanceMethod<&Loop::Close>("close")}));
}

}  // namespace shardwire
