// An addon of its own, since it needs libibumad: InfiniBand ports, and datagrams to their subnet
// administrator. Whatever may wait runs in libuv's thread pool.
#include <endian.h>
#include <infiniband/umad.h>

#include <cerrno>
#include <cstring>
#include <memory>

#include "../addon.h"
#include "../background.h"

namespace shardwire {
namespace {

constexpr size_t kMadBytes = 256;
constexpr int kSaClass = 3, kSaVersion = 2, kRmppVersion = 1;
constexpr int kGeneralServicesQp = 1;
constexpr uint32_t kGeneralServicesKey = 0x80010000;

struct Port {
  umad_port_t attributes;
  std::vector<uint16_t> pkeys;
};

std::vector<Port> ReadPorts() {
  std::vector<Port> ports;
  char names[UMAD_MAX_DEVICES][UMAD_CA_NAME_LEN];
  const int count = umad_get_cas_names(names, UMAD_MAX_DEVICES);
  for (int i = 0; i < count; i++) {
    umad_ca_t adapter;
    if (umad_get_ca(names[i], &adapter) < 0) continue;
    for (int number = 0; number <= adapter.numports && number < UMAD_CA_MAX_PORTS; number++) {
      const umad_port_t* port = adapter.ports[number];
      if (port) ports.push_back({*port, {port->pkeys, port->pkeys + port->pkeys_size}});
    }
    umad_release_ca(&adapter);
  }
  return ports;
}

Napi::Value DescribePorts(Napi::Env env, const std::vector<Port>& ports) {
  auto list = Napi::Array::New(env);
  for (const auto& [attributes, pkeys] : ports) {
    const __be64 gid[] = {attributes.gid_prefix, attributes.port_guid};
    auto port = Napi::Object::New(env);
    auto keys = Napi::Array::New(env);
    for (uint16_t pkey : pkeys) keys.Set(keys.Length(), pkey);
    port.Set("adapter", static_cast<const char*>(attributes.ca_name));
    port.Set("number", attributes.portnum);
    port.Set("linkLayer", static_cast<const char*>(attributes.link_layer));
    port.Set("state", attributes.state);
    port.Set("lid", attributes.base_lid);
    port.Set("lmc", attributes.lmc);
    port.Set("managerLid", attributes.sm_lid);
    port.Set("managerSl", attributes.sm_sl);
    port.Set("gid", Napi::Buffer<__be64>::Copy(env, gid, 2));
    port.Set("pkeys", keys);
    list.Set(list.Length(), port);
  }
  return list;
}

Napi::Value ListPorts(const Napi::CallbackInfo& info) {
  return InBackground(info.Env(), ReadPorts, DescribePorts);
}

struct Agent {
  ~Agent() {
    if (port >= 0) umad_close_port(port);
  }
  int port = -1, id = -1;
};

// A receive that is under way keeps the port open past `close`.
using Handle = std::shared_ptr<Agent>;
constexpr napi_type_tag kHandleTag{0x7368617264776972, 0x756d61646167656e};

Handle& HandleOf(const Napi::CallbackInfo& info) {
  Arguments args(info);
  args.Require(info[0].IsExternal(), "not an agent");
  const auto external = info[0].As<Napi::External<Handle>>();
  args.Require(external.CheckTypeTag(&kHandleTag) && *external.Data(), "not an open agent");
  return *external.Data();
}

Napi::Value Open(const Napi::CallbackInfo& info) {
  Arguments args(info);
  return InBackground(
      info.Env(),
      [adapter = args.Text(0), number = args.Index(1)] {
        auto agent = std::make_shared<Agent>();
        agent->id = agent->port = umad_open_port(adapter.c_str(), number);
        if (agent->port >= 0) {
          agent->id = umad_register(agent->port, kSaClass, kSaVersion, kRmppVersion, nullptr);
        }
        return agent;
      },
      [](Napi::Env env, const Handle& agent) -> Napi::Value {
        if (agent->id < 0) return Napi::Number::New(env, agent->id);
        auto external = Napi::External<Handle>::New(env, new Handle(agent),
                                                    [](Napi::Env, Handle* own) { delete own; });
        external.TypeTag(&kHandleTag);
        return external;
      });
}

void Close(const Napi::CallbackInfo& info) { HandleOf(info).reset(); }

// libibumad's header, and a datagram behind it.
struct Envelope {
  alignas(ib_user_mad_t) uint8_t bytes[sizeof(ib_user_mad_t) + kMadBytes]{};
  int result = 0;
};

Napi::Value Send(const Napi::CallbackInfo& info) {
  Arguments args(info);
  const Agent& agent = *HandleOf(info);
  Envelope out;
  std::memcpy(umad_get_mad(out.bytes), args.Within(args.Bytes(1), 0, kMadBytes), kMadBytes);
  umad_set_addr(out.bytes, args.Index(2), kGeneralServicesQp, args.Index(3), kGeneralServicesKey);
  umad_set_pkey(out.bytes, args.Index(4));
  return args.Result(umad_send(agent.port, agent.id, out.bytes, kMadBytes, args.Index(5), 0));
}

Napi::Value Receive(const Napi::CallbackInfo& info) {
  return InBackground(
      info.Env(),
      [agent = HandleOf(info), timeout_ms = Arguments(info).Index(1)] {
        Envelope in;
        int length = kMadBytes;
        in.result = umad_recv(agent->port, in.bytes, &length, timeout_ms);
        // libibumad gives -EIO for a wait that a signal has interrupted.
        if (in.result == -EIO && errno == EINTR) in.result = -EINTR;
        return in;
      },
      [](Napi::Env env, Envelope& in) -> Napi::Value {
        if (in.result < 0) return Napi::Number::New(env, in.result);
        auto arrival = Napi::Object::New(env);
        const auto* mad = static_cast<uint8_t*>(umad_get_mad(in.bytes));
        arrival.Set("status", umad_status(in.bytes));
        arrival.Set("mad", Napi::Buffer<uint8_t>::Copy(env, mad, kMadBytes));
        return arrival;
      });
}

}  // namespace
}  // namespace shardwire

static Napi::Object Initialize(Napi::Env, Napi::Object exports) {
  using namespace shardwire;
  Export<ListPorts>(exports, "listPorts");
  Export<Open>(exports, "open");
  Export<Close>(exports, "close");
  Export<Send>(exports, "send");
  Export<Receive>(exports, "receive");
  return exports;
}

NODE_API_MODULE(shardwire_umad, Initialize)
