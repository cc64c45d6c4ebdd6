// The verbs that go to the kernel or the firmware, and so run in libuv's thread pool.
#include <dlfcn.h>
#include <endian.h>
#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "../background.h"
#include "verbs.h"

namespace shardwire {
namespace {

// An object, or the step at which making it failed.
template <typename T>
struct Made {
  Made& Failed(const char* step, int number = errno) {
    failed = step;
    error = number;
    object.reset();
    return *this;
  }
  std::shared_ptr<T> object = std::make_shared<T>();
  const char* failed = nullptr;
  int error = 0;
};

template <typename Work, typename Describe>
Napi::Value Make(Napi::Env env, Work work, Describe describe) {
  return InBackground(env, work, [describe](Napi::Env env, auto& made) {
    auto result = Napi::Object::New(env);
    if (made.failed) {
      result.Set("failed", made.failed);
      result.Set("errno", made.error);
    } else {
      describe(result, made.object);
    }
    return result;
  });
}

int Field(Napi::Value object, const char* name) {
  return object.As<Napi::Object>().Get(name).As<Napi::Number>().Int32Value();
}

using DeviceList = Own<ibv_device*, ibv_free_device_list>;

struct Port {
  std::string adapter;
  int number;
  ibv_device_attr device;
  ibv_port_attr attributes;
  std::vector<ibv_gid_entry> gids;
  std::vector<uint16_t> pkeys;
};

void ReadPort(ibv_context* context, Port port, std::vector<Port>& ports) {
  if (ibv_query_port(context, port.number, &port.attributes) != 0) return;
  for (int index = 0; index < port.attributes.gid_tbl_len; index++) {
    ibv_gid_entry entry;
    if (ibv_query_gid_ex(context, port.number, index, &entry, 0) == 0) port.gids.push_back(entry);
  }
  for (int index = 0; index < port.attributes.pkey_tbl_len; index++) {
    __be16 pkey = 0;
    ibv_query_pkey(context, port.number, index, &pkey);
    port.pkeys.push_back(be16toh(pkey));
  }
  ports.push_back(port);
}

Made<std::vector<Port>> ReadPorts() {
  Made<std::vector<Port>> made;
  const DeviceList devices(ibv_get_device_list(nullptr));
  if (!devices) return made.Failed("list the RDMA devices");
  int refusal = 0;
  for (ibv_device** device = devices.get(); *device; device++) {
    // iWARP connects only through its own connection manager.
    if ((*device)->transport_type != IBV_TRANSPORT_IB) continue;
    const Own<ibv_context, ibv_close_device> context(ibv_open_device(*device));
    Port port{ibv_get_device_name(*device), 1, {}, {}, {}, {}};
    if (!context) refusal = errno;
    if (!context || ibv_query_device(context.get(), &port.device) != 0) continue;
    for (; port.number <= port.device.phys_port_cnt; port.number++) {
      ReadPort(context.get(), port, *made.object);
    }
  }
  return refusal && made.object->empty() ? made.Failed("open an RDMA device", refusal) : made;
}

// Only the library's file name tells it, as in libibverbs.so.1.14.44.0. 0 if that does not.
int ReadRdmaCoreRelease() {
  Dl_info library;
  char path[PATH_MAX];
  int release = 0;
  if (dladdr(reinterpret_cast<void*>(ibv_open_device), &library) &&
      realpath(library.dli_fname, path)) {
    std::sscanf(std::strrchr(path, '/'), "/libibverbs.so.1.%*d.%d", &release);
  }
  return release;
}

bool HasWindows(const ibv_device_attr& device) {
  constexpr uint32_t kMellanox = 0x02c9;
  constexpr unsigned kType2 = IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
  // Until 2022, mlx5 wrote past the send queue when a bind wrapped around its end.
  static const bool mlx5_can_bind = ReadRdmaCoreRelease() >= 42;
  if (device.vendor_id == kMellanox && !mlx5_can_bind) return false;
  return device.max_mw > 0 && (device.device_cap_flags & kType2) != 0;
}

Napi::Object DescribePort(Napi::Env env, const Port& port) {
  const auto& [adapter, number, device, attributes, gids, pkeys] = port;
  auto result = Napi::Object::New(env);
  auto gid_list = Napi::Array::New(env), pkey_list = Napi::Array::New(env);
  for (const ibv_gid_entry& entry : gids) {
    auto gid = Napi::Object::New(env);
    gid.Set("index", entry.gid_index);
    gid.Set("type", entry.gid_type);
    gid.Set("bytes", Napi::Buffer<uint8_t>::Copy(env, entry.gid.raw, sizeof entry.gid));
    gid_list.Set(gid_list.Length(), gid);
  }
  for (uint16_t pkey : pkeys) pkey_list.Set(pkey_list.Length(), pkey);
  result.Set("adapter", adapter);
  result.Set("number", number);
  result.Set("isActive", attributes.state == IBV_PORT_ACTIVE);
  result.Set("needsGrh", (attributes.flags & IBV_QPF_GRH_REQUIRED) != 0);
  result.Set("lid", attributes.lid);
  result.Set("lmc", attributes.lmc);
  result.Set("mtuBytes", 128 << attributes.active_mtu);
  result.Set("maxMessageBytes", attributes.max_msg_sz);
  result.Set("maxRequests", device.max_qp_wr);
  result.Set("maxReceives", device.max_srq ? device.max_srq_wr : 0);
  result.Set("maxCompletions", device.max_cqe);
  result.Set("maxReads", std::min(device.max_qp_rd_atom, device.max_qp_init_rd_atom));
  result.Set("hasWindows", HasWindows(device));
  result.Set("gids", gid_list);
  result.Set("pkeys", pkey_list);
  return result;
}

Napi::Value ListPorts(const Napi::CallbackInfo& info) {
  return Make(info.Env(), ReadPorts, [](Napi::Object result, const auto& ports) {
    auto list = Napi::Array::New(result.Env());
    for (const Port& port : *ports) list.Set(list.Length(), DescribePort(result.Env(), port));
    result.Set("ports", list);
  });
}

Napi::Value LockedMemoryLimit(const Napi::CallbackInfo& info) {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return Napi::Number::New(info.Env(), static_cast<double>(limit.rlim_cur));
}

struct Plan {
  std::string adapter;
  int slot_bytes, receive_slots, send_slots, completions;
  bool has_windows;
};

Made<HcaContext> BuildHca(const Plan& plan) {
  Made<HcaContext> made;
  HcaContext& hca = *made.object;
  const DeviceList devices(ibv_get_device_list(nullptr));
  errno = ENODEV;
  for (ibv_device** device = devices.get(); device && *device; device++) {
    if (plan.adapter == (*device)->name) hca.context.reset(ibv_open_device(*device));
  }
  ibv_context* context = hca.context.get();
  if (!context) return made.Failed("open the device");
  hca.domain.reset(ibv_alloc_pd(context));
  if (!hca.domain) return made.Failed("make a protection domain");

  hca.slot_bytes = plan.slot_bytes;
  hca.receive_slots = plan.receive_slots;
  if (plan.has_windows) hca.access |= IBV_ACCESS_MW_BIND;
  hca.slots = std::make_shared<Slots>(hca.slot_bytes * (hca.receive_slots + plan.send_slots));
  const Span<uint8_t> bytes = hca.slots->bytes;
  if (bytes.data != MAP_FAILED) hca.own_memory = hca.Register(bytes.data, bytes.length);
  if (!hca.own_memory) return made.Failed("register memory");

  hca.channel.reset(ibv_create_comp_channel(context));
  if (!hca.channel) return made.Failed("make a completion channel");
  for (int fd : {hca.channel->fd, context->async_fd}) {
    // A shard reads them until they are empty.
    const int flags = fcntl(fd, F_GETFL);
    if (flags < 0 || fcntl(fd, F_SETFL, flags | O_NONBLOCK) < 0)
      return made.Failed("make a channel non-blocking");
  }
  hca.completions.reset(ibv_create_cq(context, plan.completions, nullptr, hca.channel.get(), 0));
  if (!hca.completions) return made.Failed("make a completion queue");
  ibv_srq_init_attr wanted{nullptr, {static_cast<uint32_t>(plan.receive_slots), 1, 0}};
  hca.receives.reset(ibv_create_srq(hca.domain.get(), &wanted));
  if (!hca.receives) return made.Failed("make a shared receive queue");
  for (size_t slot = 0; slot < hca.receive_slots; slot++) {
    if (const int error = hca.PostReceive(slot)) return made.Failed("post receives", error);
  }
  return made;
}

Napi::Value OpenHca(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const Plan plan{args.Text(0),  args.Index(1), args.Index(2),
                  args.Index(3), args.Index(4), args.Flag(5)};
  return Make(
      info.Env(), [plan] { return BuildHca(plan); },
      [](Napi::Object result, const std::shared_ptr<HcaContext>& hca) {
        result.Set("handle", Handles::Add(result.Env(), hca));
        result.Set("channel", hca->channel->fd);
        result.Set("events", hca->context->async_fd);
      });
}

Napi::Value CreateQueuePair(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const auto hca = Handles::Find<HcaContext>(args, args.Index(0));
  const auto wanted = std::make_shared<ibv_qp_init_attr>();
  wanted->qp_type = args.Flag(1) ? IBV_QPT_RC : IBV_QPT_UD;
  wanted->send_cq = wanted->recv_cq = hca->completions.get();
  wanted->srq = hca->receives.get();
  wanted->cap.max_send_wr = args.Index(2);
  wanted->cap.max_send_sge = 1;
  wanted->cap.max_inline_data = args.Index(3);
  const auto build = [hca, wanted, windows = args.Index(4)] {
    Made<QueuePair> made;
    made.object->hca = hca;
    made.object->pair.reset(ibv_create_qp(hca->domain.get(), wanted.get()));
    if (!made.object->pair) return made.Failed("make a queue pair");
    for (int count = 0; count < windows; count++) {
      Window window(ibv_alloc_mw(hca->domain.get(), IBV_MW_TYPE_2));
      if (window) made.object->windows.push_back(std::move(window));
    }
    return made;
  };
  return Make(info.Env(), build, [wanted](Napi::Object result, const auto& made) {
    auto keys = Napi::Array::New(result.Env());
    for (const Window& window : made->windows) keys.Set(keys.Length(), window->rkey);
    result.Set("handle", Handles::Add(result.Env(), made));
    result.Set("number", made->pair->qp_num);
    result.Set("inlineBytes", wanted->cap.max_inline_data);
    result.Set("windowKeys", keys);
  });
}

ibv_ah_attr ReadAddressVector(const Arguments& args, Napi::Value address_vector) {
  ibv_ah_attr result{};
  const auto dgid = address_vector.As<Napi::Object>().Get("dgid").As<Napi::Uint8Array>();
  args.Require(dgid.ByteLength() == sizeof result.grh.dgid, "not a GID");
  std::memcpy(result.grh.dgid.raw, dgid.Data(), sizeof result.grh.dgid);
  result.grh.sgid_index = Field(address_vector, "gidIndex");
  result.grh.flow_label = Field(address_vector, "flowLabel");
  result.grh.hop_limit = Field(address_vector, "hopLimit");
  result.grh.traffic_class = Field(address_vector, "trafficClass");
  result.is_global = Field(address_vector, "isGlobal");
  result.dlid = Field(address_vector, "dlid");
  result.sl = Field(address_vector, "sl");
  result.src_path_bits = Field(address_vector, "pathBits");
  result.static_rate = Field(address_vector, "rate");
  result.port_num = Field(address_vector, "port");
  return result;
}

// The mask has a bit for each attribute that is given.
Napi::Value ModifyQueuePair(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const auto target = Handles::Find<QueuePair>(args, args.Index(0));
  const auto given = info[1].As<Napi::Object>();
  ibv_qp_attr wanted{};
  int mask = 0;
  const auto take = [&](const char* name, int bit, auto& field) {
    if (!given.Has(name)) return;
    field = static_cast<std::remove_reference_t<decltype(field)>>(Field(given, name));
    mask |= bit;
  };
  take("state", IBV_QP_STATE, wanted.qp_state);
  take("port", IBV_QP_PORT, wanted.port_num);
  take("pkeyIndex", IBV_QP_PKEY_INDEX, wanted.pkey_index);
  take("access", IBV_QP_ACCESS_FLAGS, wanted.qp_access_flags);
  take("qkey", IBV_QP_QKEY, wanted.qkey);
  take("mtu", IBV_QP_PATH_MTU, wanted.path_mtu);
  take("peerNumber", IBV_QP_DEST_QPN, wanted.dest_qp_num);
  take("receivePsn", IBV_QP_RQ_PSN, wanted.rq_psn);
  take("sendPsn", IBV_QP_SQ_PSN, wanted.sq_psn);
  take("peersReads", IBV_QP_MAX_DEST_RD_ATOMIC, wanted.max_dest_rd_atomic);
  take("ownReads", IBV_QP_MAX_QP_RD_ATOMIC, wanted.max_rd_atomic);
  take("rnrTimer", IBV_QP_MIN_RNR_TIMER, wanted.min_rnr_timer);
  take("rnrRetries", IBV_QP_RNR_RETRY, wanted.rnr_retry);
  take("timeout", IBV_QP_TIMEOUT, wanted.timeout);
  take("retries", IBV_QP_RETRY_CNT, wanted.retry_cnt);
  if (given.Has("addressVector")) {
    wanted.ah_attr = ReadAddressVector(args, given.Get("addressVector"));
    mask |= IBV_QP_AV;
  }
  const auto modify = [target, wanted, mask]() mutable {
    Made<bool> made;
    const int error = ibv_modify_qp(target->pair.get(), &wanted, mask);
    return error ? made.Failed("bring up a queue pair", error) : made;
  };
  return Make(info.Env(), modify, [](Napi::Object, const auto&) {});
}

Napi::Value CreateAddress(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const auto build = [hca = Handles::Find<HcaContext>(args, args.Index(0)),
                      address_vector = ReadAddressVector(args, info[1])]() mutable {
    Made<Address> made;
    made.object->hca = hca;
    made.object->handle.reset(ibv_create_ah(hca->domain.get(), &address_vector));
    return made.object->handle ? made : made.Failed("make an address handle");
  };
  return Make(info.Env(), build, [](Napi::Object result, const auto& address) {
    result.Set("handle", Handles::Add(result.Env(), address));
  });
}

Napi::Value Destroy(const Napi::CallbackInfo& info) {
  Arguments args(info);
  // Behind a second pointer, so that the copies of the closure do not keep it.
  auto last = std::make_shared<std::shared_ptr<void>>(Handles::Take(info.Env(), args.Index(0)));
  args.Require(*last != nullptr, "not this thread's handle");
  const auto destroy = [last] {
    last->reset();
    return true;
  };
  return InBackground(info.Env(), destroy, [](Napi::Env env, bool) { return env.Undefined(); });
}

}  // namespace

void ExportVerbsControl(Napi::Object exports) {
  Export<ListPorts>(exports, "listPorts");
  Export<LockedMemoryLimit>(exports, "lockedMemoryLimit");
  Export<OpenHca>(exports, "openHca");
  Export<CreateQueuePair>(exports, "createQueuePair");
  Export<ModifyQueuePair>(exports, "modifyQueuePair");
  Export<CreateAddress>(exports, "createAddress");
  Export<Destroy>(exports, "destroy");
}

}  // namespace shardwire
