// An addon of its own, since it needs libibverbs.
#include "verbs.h"

#include <unistd.h>

namespace shardwire {
namespace {

struct Table {
  std::mutex mutex;
  std::unordered_map<int32_t, std::pair<const char*, std::shared_ptr<void>>> objects;
  int32_t last = 0;
};

// Never destroyed: other threads may still run while the process exits.
Table& table = *new Table;

std::shared_ptr<void> Remove(int32_t handle) {
  std::lock_guard lock(table.mutex);
  return std::move(table.objects.extract(handle).mapped().second);
}

}  // namespace

Handles::~Handles() {
  for (int32_t handle : own_) Remove(handle);
}

int32_t Handles::Add(Napi::Env env, const char* kind, std::shared_ptr<void> object) {
  std::lock_guard lock(table.mutex);
  do table.last = table.last % INT32_MAX + 1;
  while (table.objects.count(table.last));
  table.objects[table.last] = {kind, object};
  env.GetInstanceData<Handles>()->own_.insert(table.last);
  return table.last;
}

std::shared_ptr<void> Handles::Find(const Arguments& args, const char* kind, int32_t handle) {
  std::lock_guard lock(table.mutex);
  const auto found = table.objects.find(handle);
  args.Require(found != table.objects.end() && found->second.first == kind, "no such handle");
  return found->second.second;
}

std::shared_ptr<void> Handles::Take(Napi::Env env, int32_t handle) {
  return env.GetInstanceData<Handles>()->own_.erase(handle) ? Remove(handle) : nullptr;
}

Registration HcaContext::Register(uint8_t* start, size_t length) const {
  // Before Linux 5.9 a fork could leave the adapter with the child's copy of a page.
  madvise(start, length, MADV_DONTFORK);
  return Registration(ibv_reg_mr(domain.get(), start, length, access));
}

int HcaContext::PostReceive(size_t slot) const {
  const auto address = reinterpret_cast<uintptr_t>(slots->bytes.data + slot * slot_bytes);
  ibv_sge buffer{address, static_cast<uint32_t>(slot_bytes), own_memory->lkey};
  ibv_recv_wr request{slot, nullptr, &buffer, 1}, *bad;
  return ibv_post_srq_recv(receives.get(), &request, &bad);
}

}  // namespace shardwire

static Napi::Object Initialize(Napi::Env env, Napi::Object exports) {
  env.SetInstanceData(new shardwire::Handles);
  shardwire::ExportVerbsControl(exports);
  shardwire::ExportVerbsData(exports);
  return exports;
}

NODE_API_MODULE(shardwire_verbs, Initialize)
