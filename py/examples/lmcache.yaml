chunk_size: 256
local_cpu: false
max_local_cpu_size: 1
remote_storage_plugins: [kvferry]
extra_config:
  remote_storage_plugin.kvferry.module_path: kvferry.lmcache
  remote_storage_plugin.kvferry.class_name: KVFerryAdapter
  remote_storage_plugin.kvferry.master: "127.0.0.1:50051"
