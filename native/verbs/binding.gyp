{
  "includes": ["../common.gypi"],
  "targets": [{ "target_name": "verbs", "sources": ["verbs.cc", "control.cc", "data.cc"], "libraries": ["-libverbs"] }]
}
