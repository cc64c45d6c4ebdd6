// Queues of bytes that the threads of a process share. JavaScript cannot keep these itself: shared
// buffers do not grow or get freed on demand, and a thread that is terminated stops between any two
// steps. Here each call is one step.
#include <algorithm>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "addon.h"

namespace shardwire {
namespace {

using Key = int64_t;
using Member = int32_t;

// A key's low bits are its class. The keeper always hears of the even classes, and of every
// hold and close.
constexpr Key kClasses = 4;
constexpr Member kKeeper = 1;
constexpr int32_t kAbandoned = 1;
constexpr size_t kCursorBytes = 8, kPrefixBytes = 8, kBatchBytes = 256 * 1024;
enum Change : int32_t { kFilled = 1, kPopped = 2, kClosed = 4 };
enum CloseMode : int32_t { kKeep, kDropIfFirst, kDrop };

// Starts with a word for the reader's own use. Nothing is added once it has been looked at.
struct Batch {
  ~Batch() { free(data); }
  bool Reserve(size_t more) {
    if (length + more <= capacity) return true;
    const size_t wanted = std::max(length + more, 2 * capacity);
    auto* grown = static_cast<uint8_t*>(realloc(data, wanted));
    if (!grown) return false;
    if (!data) std::memset(grown, 0, kCursorBytes);
    data = grown;
    capacity = wanted;
    return true;
  }
  // With a prefix, the parts get their total length before them and zeros to a multiple of 8
  // behind.
  bool Add(const std::vector<Span<uint8_t>>& parts, uint64_t total, bool prefixed) {
    const size_t size = prefixed ? kPrefixBytes + (total + 7) / 8 * 8 : total;
    if (!Reserve(size)) return false;
    uint8_t* to = data + length;
    if (prefixed) {
      std::memset(to + size - 8, 0, 8);
      to = static_cast<uint8_t*>(mempcpy(to, &total, kPrefixBytes));
    }
    for (const auto& part : parts) {
      if (part.length > 0) to = static_cast<uint8_t*>(mempcpy(to, part.data, part.length));
    }
    length += size;
    return true;
  }

  uint8_t* data = nullptr;
  size_t length = kCursorBytes, capacity = 0;
  bool seen = false;
};

struct Queue {
  std::deque<std::shared_ptr<Batch>> batches;
  size_t bytes = 0;
  int32_t closed_with = 0;
  // A close that waits for the holder.
  int32_t closing_with = 0;
  Member holder = 0;
  std::unordered_map<Member, int32_t> watchers;
};

struct Mailbox {
  napi_threadsafe_function wake = nullptr;
  std::unordered_set<Key> news;
};

struct Room {
  void Tell(Member member, Key key) {
    const auto found = mailboxes.find(member);
    if (found == mailboxes.end()) return;
    Mailbox& box = found->second;
    if (box.news.empty() && box.wake) {
      napi_call_threadsafe_function(box.wake, nullptr, napi_tsfn_nonblocking);
    }
    box.news.insert(key);
  }

  void Changed(Key key, Queue& queue, int32_t change) {
    if (change & kClosed || (change & kFilled && key % 2 == 0)) Tell(kKeeper, key);
    for (auto watcher = queue.watchers.begin(); watcher != queue.watchers.end();) {
      const bool told = watcher->second & change;
      if (told) Tell(watcher->first, key);
      watcher = told ? queue.watchers.erase(watcher) : std::next(watcher);
    }
  }

  Queue& At(Key key) {
    const auto [entry, is_new] = queues.try_emplace(key);
    if (is_new) entry->second.closed_with = class_closed_with[key % kClasses];
    return entry->second;
  }

  void Close(Key key, Queue& queue, int32_t code, int32_t mode) {
    if (queue.closed_with && mode != kDrop) return;
    if (queue.holder && key % 2 == 0 && mode == kKeep && code != kAbandoned) {
      if (!queue.closing_with) queue.closing_with = code;
      return;
    }
    queue.closed_with = code;
    if (mode != kKeep) {
      queue.batches.clear();
      queue.bytes = 0;
    }
    Changed(key, queue, kClosed);
  }

  void LetGo(Key key, Queue& queue, Member member) {
    if (queue.holder != member) return;
    queue.holder = 0;
    if (queue.closing_with) Close(key, queue, queue.closing_with, kKeep);
  }

  void CloseClass(Key key_class, int32_t code, int32_t mode) {
    if (!class_closed_with[key_class]) class_closed_with[key_class] = code;
    for (auto& [key, queue] : queues) {
      if (key % kClasses == key_class) Close(key, queue, code, mode);
    }
  }

  std::mutex mutex;
  std::unordered_map<Key, Queue> queues;
  std::unordered_map<Member, Mailbox> mailboxes{{kKeeper, {}}};
  Member last_member = kKeeper;
  int32_t class_closed_with[kClasses]{};
  // Of what was added with a prefix to class 0.
  double entries = 0, entry_bytes = 0;
};

// Never destroyed: other threads may still run while the process exits.
std::mutex& rooms_mutex = *new std::mutex;
auto& rooms = *new std::unordered_map<int64_t, std::weak_ptr<Room>>;
int64_t last_room = 0;

// One member's use of a room, which lasts as long as any member does.
class Mailroom : public Napi::ObjectWrap<Mailroom> {
 public:
  explicit Mailroom(const Napi::CallbackInfo& info) : ObjectWrap(info) {
    Arguments args(info);
    id_ = args.Size(0);
    const bool is_keeper = args.Flag(1);
    args.Require(info[2].IsFunction(), "a mailroom needs a function");
    is_founder_ = id_ == 0;
    std::shared_ptr<Room> room = FindOrFound();
    args.Require(room != nullptr, "no such mailroom");
    napi_threadsafe_function wake;
    NAPI_THROW_IF_FAILED_VOID(info.Env(), napi_create_threadsafe_function(
                                              info.Env(), info[2], nullptr, info[0].ToString(), 0,
                                              1, nullptr, nullptr, nullptr, nullptr, &wake));
    room_ = std::move(room);
    wake_ = wake;
    // Hooks run last to first, so this one is ahead of the function's own.
    napi_add_env_cleanup_hook(info.Env(), OnExit, this);
    std::lock_guard lock(room_->mutex);
    member_ = is_keeper ? kKeeper : ++room_->last_member;
    room_->mailboxes[member_].wake = wake_;
    if (is_keeper) napi_call_threadsafe_function(wake_, nullptr, napi_tsfn_nonblocking);
  }

  ~Mailroom() override { Depart(); }

  static Napi::Function Define(Napi::Env env) {
    return DefineClass(
        env, "Mailroom",
        {InstanceMethod<&Mailroom::Describe>("describe"),
         InstanceMethod<&Mailroom::Append>("append"), InstanceMethod<&Mailroom::Front>("front"),
         InstanceMethod<&Mailroom::Pop>("pop"), InstanceMethod<&Mailroom::Look>("look"),
         InstanceMethod<&Mailroom::Close>("close"),
         InstanceMethod<&Mailroom::CloseClass>("closeClass"),
         InstanceMethod<&Mailroom::Hold>("hold"), InstanceMethod<&Mailroom::Erase>("erase"),
         InstanceMethod<&Mailroom::TakeNews>("takeNews"),
         InstanceMethod<&Mailroom::KeepAlive>("keepAlive"),
         InstanceMethod<&Mailroom::Leave>("leave")});
  }

 private:
  static Napi::Value Numbers(Napi::Env env, const std::vector<double>& values) {
    Napi::Float64Array array = Napi::Float64Array::New(env, values.size());
    std::copy(values.begin(), values.end(), array.Data());
    return array;
  }

  static void OnExit(void* self) {
    auto* mailroom = static_cast<Mailroom*>(self);
    if (mailroom->is_founder_) {
      std::lock_guard lock(mailroom->room_->mutex);
      for (Key key = 0; key < kClasses; key++) mailroom->room_->CloseClass(key, kAbandoned, kKeep);
    }
    mailroom->Depart();
  }

  std::shared_ptr<Room> FindOrFound() {
    std::lock_guard lock(rooms_mutex);
    if (id_ != 0) return rooms.count(id_) ? rooms[id_].lock() : nullptr;
    id_ = ++last_room;
    std::shared_ptr<Room> room(new Room, [id = id_](Room* last) {
      delete last;
      std::lock_guard erasing(rooms_mutex);
      rooms.erase(id);
    });
    rooms[id_] = room;
    return room;
  }

  void Depart() {
    if (!room_) return;
    {
      std::lock_guard lock(room_->mutex);
      room_->mailboxes.erase(member_);
      for (Key key : touched_) {
        const auto found = room_->queues.find(key);
        if (found == room_->queues.end()) continue;
        found->second.watchers.erase(member_);
        room_->LetGo(key, found->second, member_);
      }
      room_->Tell(kKeeper, -member_);
    }
    napi_remove_env_cleanup_hook(Env(), OnExit, this);
    napi_release_threadsafe_function(wake_, napi_tsfn_abort);
    room_.reset();
  }

  std::unique_lock<std::mutex> Enter(const Arguments& args) {
    args.Require(room_ != nullptr, "this mailroom has been left");
    return std::unique_lock(room_->mutex);
  }

  Napi::Value Describe(const Napi::CallbackInfo& info) {
    std::vector<double> values;
    {
      const auto lock = Enter(Arguments(info));
      values = {static_cast<double>(id_), static_cast<double>(member_), room_->entries,
                room_->entry_bytes};
      values.resize(values.size() + kClasses);
      for (const auto& [key, queue] : room_->queues) values[4 + key % kClasses] += queue.bytes;
    }
    return Numbers(info.Env(), values);
  }

  Napi::Value Append(const Napi::CallbackInfo& info) {
    Arguments args(info);
    const Key key = args.Size(0);
    const bool prefixed = args.Flag(2);
    const std::vector<Span<uint8_t>> parts = args.ByteList(1);
    size_t total = 0;
    for (const auto& part : parts) total += part.length;

    // A long copy is made before the others are locked out.
    std::shared_ptr<Batch> own;
    if (total >= kBatchBytes / 4) {
      own = std::make_shared<Batch>();
      args.Require(own->Add(parts, total, prefixed), "out of memory");
    }
    const auto lock = Enter(args);
    Queue& queue = room_->At(key);
    if (queue.closed_with) return Napi::Number::New(info.Env(), -queue.closed_with);
    const bool was_empty = queue.batches.empty();
    const bool joins = !own && !was_empty && !queue.batches.back()->seen &&
                       queue.batches.back()->length < kBatchBytes;
    std::shared_ptr<Batch> batch = own     ? own
                                   : joins ? queue.batches.back()
                                           : std::make_shared<Batch>();
    const size_t before = joins ? batch->length : kCursorBytes;
    if (!own) args.Require(batch->Add(parts, total, prefixed), "out of memory");
    if (!joins) queue.batches.push_back(batch);
    queue.bytes += batch->length - before;
    if (prefixed && key % kClasses == 0) {
      room_->entries++;
      room_->entry_bytes += total;
    }
    if (was_empty) room_->Changed(key, queue, kFilled);
    return Napi::Number::New(info.Env(), static_cast<double>(queue.bytes));
  }

  Napi::Value Front(const Napi::CallbackInfo& info) {
    Arguments args(info);
    std::shared_ptr<Batch> batch;
    {
      const auto lock = Enter(args);
      Queue& queue = room_->At(args.Size(0));
      if (queue.batches.empty()) return info.Env().Undefined();
      batch = queue.batches.front();
      batch->seen = true;
    }
    return Napi::ArrayBuffer::New(info.Env(), batch->data, batch->length,
                                  [batch](Napi::Env, void*) {});
  }

  void Pop(const Napi::CallbackInfo& info) {
    Arguments args(info);
    const Key key = args.Size(0);
    const auto lock = Enter(args);
    Queue& queue = room_->At(key);
    if (queue.batches.empty()) return;
    queue.bytes -= queue.batches.front()->length - kCursorBytes;
    queue.batches.pop_front();
    const bool is_over = queue.closed_with && queue.batches.empty();
    room_->Changed(key, queue, is_over ? kPopped | kClosed : kPopped);
  }

  void Look(const Napi::CallbackInfo& info) {
    Arguments args(info);
    const Key key = args.Size(0);
    const int32_t changes = args.Index(1);
    const Span<double> out = args.Doubles(2);
    args.Require(out.length >= 3, "no room for the result");
    const auto lock = Enter(args);
    Queue& queue = room_->At(key);
    if (changes) {
      queue.watchers[member_] |= changes;
      touched_.insert(key);
    }
    out.data[0] = static_cast<double>(queue.bytes);
    out.data[1] = queue.closed_with;
    out.data[2] = queue.holder;
  }

  void Close(const Napi::CallbackInfo& info) {
    Arguments args(info);
    const Key key = args.Size(0);
    const auto lock = Enter(args);
    room_->Close(key, room_->At(key), args.Index(1), args.Index(2));
  }

  void CloseClass(const Napi::CallbackInfo& info) {
    Arguments args(info);
    const auto lock = Enter(args);
    room_->CloseClass(args.Index(0) % kClasses, args.Index(1), args.Index(2));
  }

  Napi::Value Hold(const Napi::CallbackInfo& info) {
    Arguments args(info);
    const Key key = args.Size(0);
    const bool holds = args.Flag(1);
    const auto lock = Enter(args);
    Queue& queue = room_->At(key);
    const bool may = queue.holder == 0 || queue.holder == member_;
    if (!holds) room_->LetGo(key, queue, member_);
    if (may && holds) {
      queue.holder = member_;
      touched_.insert(key);
      room_->Tell(kKeeper, key);
    }
    return Napi::Boolean::New(info.Env(), may);
  }

  // Forgets this member's interest in a key, and with `true` the queue itself.
  void Erase(const Napi::CallbackInfo& info) {
    Arguments args(info);
    const Key key = args.Size(0);
    const auto lock = Enter(args);
    touched_.erase(key);
    if (args.Flag(1)) room_->queues.erase(key);
  }

  Napi::Value TakeNews(const Napi::CallbackInfo& info) {
    std::unordered_set<Key> news;
    {
      const auto lock = Enter(Arguments(info));
      news.swap(room_->mailboxes[member_].news);
    }
    return Numbers(info.Env(), {news.begin(), news.end()});
  }

  void KeepAlive(const Napi::CallbackInfo& info) {
    if (!room_) return;
    const bool alive = Arguments(info).Flag(0);
    (alive ? napi_ref_threadsafe_function : napi_unref_threadsafe_function)(info.Env(), wake_);
  }

  void Leave(const Napi::CallbackInfo&) { Depart(); }

  std::shared_ptr<Room> room_;
  napi_threadsafe_function wake_ = nullptr;
  std::unordered_set<Key> touched_;
  int64_t id_ = 0;
  Member member_ = 0;
  bool is_founder_ = false;
};

}  // namespace

void ExportMailroom(Napi::Object exports) {
  Export(exports, "Mailroom", Mailroom::Define(exports.Env()));
}

}  // namespace shardwire
