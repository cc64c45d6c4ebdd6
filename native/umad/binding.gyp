{
  "includes": ["../common.gypi"],
  "targets": [{ "target_name": "umad", "sources": ["umad.cc"], "libraries": ["-libumad"] }]
}
