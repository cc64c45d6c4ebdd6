{
  "variables": { "werror%": "false", "umad%": "false", "verbs%": "false" },
  "target_defaults": {
    "include_dirs": ["<!(node -p \"require('node-addon-api').include_dir\")"],
    "defines": ["NAPI_VERSION=8", "NAPI_CPP_EXCEPTIONS", "NODE_API_SWALLOW_UNTHROWABLE_EXCEPTIONS"],
    "cflags!": ["-fno-exceptions", "-Wno-unused-parameter"],
    "cflags_cc!": ["-fno-exceptions"],
    "cflags": ["-Wall", "-Wextra", "-fvisibility=hidden"],
    "conditions": [["werror=='true'", { "cflags": ["-Werror"] }]]
  },
  "targets": [
    {
      "target_name": "shardwire",
      "sources": [
        "native/addon.cc",
        "native/datagrams.cc",
        "native/descriptors.cc",
        "native/loop.cc",
        "native/mailroom.cc",
        "native/memory.cc",
        "native/sctp.cc",
        "native/sockets.cc",
        "native/threads.cc"
      ]
    }
  ],
  "conditions": [
    ["umad=='true'", { "targets": [{ "target_name": "umad", "sources": ["native/umad.cc"], "libraries": ["-libumad"] }] }],
    [
      "verbs=='true'",
      {
        "targets": [
          {
            "target_name": "verbs",
            "sources": ["native/verbs.cc", "native/verbs-control.cc", "native/verbs-data.cc"],
            "libraries": ["-libverbs"]
          }
        ]
      }
    ]
  ]
}
