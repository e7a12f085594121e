"""Every setting of Mooncake 0.3.13 and 0.3.14, and what becomes of it.

Whatever bears on what is kept, for how long, where it lies, who leads, or which network is used or listened
on is honoured. What cannot be done is refused, with the alternative. Only tuning is ignored.
"""

from mooncake._rules import ON, Honoured, Ignored, Refused, Rule, Section

_DISK_IS_A_LOG = (
    "a full disk drops its oldest values; give it room for all that must stay, and leave this out"
)
_DISKS = "use enable_ssd_offload for a node's own disk, or mooncake_master --root_fs_dir for a shared one"
_NO_NVLINK = "kvferry has no NVLink transport; leave this out to use RDMA where it works, and else TCP"

#: The flags that Mooncake's programs have from their libraries.
_COMMON_FLAGS: dict[str, Rule] = {
    "flagfile fromenv tryfromenv undefok version h help helpfull helpshort": Honoured("as in gflags"),
    "helpmatch helpon helppackage helpxml": Honoured("as --help"),
    "tab_completion_columns tab_completion_word": Ignored("completion for a shell"),
    """alsologtoemail alsologtostderr colorlogtostderr drop_log_memory log_backtrace_at log_dir log_link
    log_prefix logbuflevel logbufsecs logemaillevel logfile_mode logmailer logtostderr max_log_size
    minloglevel stderrthreshold stop_logging_if_full_disk symbolize_stacktrace v vmodule""": Ignored(
        "the log goes to standard error, at the level of KVFERRY_LOG"
    ),
    "mmap_arena_pool_size use_mmap_arena_allocator": Ignored("Mooncake's allocator"),
}

#: `mooncake_master`'s flags, and the keys of its `--config_path`.
MASTER = Section(
    {
        **_COMMON_FLAGS,
        "config_path": Honoured("a JSON or YAML file of flags"),
        # Networks
        "port rpc_port rpc_address rpc_interface": Honoured("where the master listens"),
        "metrics_host metrics_port": Honoured("where its pages are"),
        "enable_http_metadata_server http_metadata_server_host http_metadata_server_port": Honoured(
            "the HTTP metadata server"
        ),
        "enable_metadata_cleanup_on_timeout": Ignored("a dead engine's name always passes to the next"),
        """max_threads rpc_thread_num handler_worker_thread_num rpc_conn_timeout_seconds
        rpc_enable_tcp_no_delay""": Ignored("Mooncake's RPC server"),
        "enable_metric_reporting": Ignored("a line of figures in the log; /metrics is always served"),
        # What is kept, and for how long
        "default_kv_lease_ttl": Honoured("--lease, which then holds in a full pool"),
        "default_kv_soft_pin_ttl": Honoured("--soft-pin"),
        "max_kv_soft_pin_ttl": Honoured("--longest-soft-pin"),
        "allow_evict_soft_pinned_objects": Honoured("false is --firm-soft-pins"),
        "eviction_ratio eviction_high_watermark_ratio": Honoured(
            "0 and 1 turn eviction off; otherwise a full node evicts what a put needs, which is never more"
        ),
        "client_ttl client_live_ttl_sec client_active_ttl_sec client_suspicion_ttl_sec": Honoured(
            "--node-ttl is the active and the suspicion time together"
        ),
        "put_start_discard_timeout_sec put_start_release_timeout_sec": Ignored(
            "an unfinished put frees its room when its call ends"
        ),
        "enable_gc": Ignored("Mooncake has dropped it"),
        # Tenants
        "enable_multi_tenants tenant_quota_connector_type tenant_quota_connector_uri": Honoured(
            "--quota-file"
        ),
        "tenant_eviction_high_watermark_ratio nof_tenant_eviction_high_watermark_ratio": Ignored(
            "a tenant loses values only when a put needs their room"
        ),
        # Where values lie
        "allocation_strategy": Refused(
            "use local_first for the writer's own host, or random or free_ratio_first for the emptiest node",
            unless=("random", "free_ratio_first", "ssd_free_ratio_first", "local_first"),
        ),
        "memory_allocator": Ignored("Mooncake's allocator"),
        """dynamic_replication_mode dynamic_replication_admission_qps_threshold
        dynamic_replication_heat_window_seconds dynamic_replication_max_memory_replicas""": Ignored(
            "further copies that speed up the reads of popular values"
        ),
        "enable_cxl": Refused("the master owns no memory; map the device, and lend it with mount_segment"),
        "cxl_path cxl_size": Ignored("they belong to --enable_cxl"),
        """nof_eviction_high_watermark_ratio nof_eviction_ratio nof_heartbeat_failures_threshold
        nof_heartbeat_interval_sec nof_heartbeat_probe_timeout_ms""": Ignored(
            "they belong to nof_replica_num"
        ),
        # Disks
        "enable_offload offload_on_evict offload_force_evict": Honoured(
            "nodes with a disk spill to it; the first two without the third are --require-spill"
        ),
        "root_fs_dir": Honoured("--node-disk, with --require-spill"),
        "quota_bytes global_file_segment_size": Honoured("the smaller is --node-disk-size"),
        "enable_disk_eviction": Refused(_DISK_IS_A_LOG, unless=ON, only_with="root_fs_dir"),
        """offload_cap_ratio offloading_queue_limit promotion_on_hit promotion_admission_threshold
        promotion_max_per_heartbeat promotion_queue_limit""": Ignored(
            "the pace of moves between memory and disks"
        ),
        # KV events
        "enable_kv_events kv_events_bind_endpoint": Honoured("--kv-events"),
        """kv_events_additional_salt kv_events_backend_id kv_events_block_size kv_events_dp_rank
        kv_events_lora_name kv_events_model_name""": Honoured("fields of each event"),
        "kv_events_emit_legacy_compat": Honoured("false is --kv-events-no-legacy-fields"),
        "kv_events_emit_object_key": Refused(
            "an event says nothing without its key; leave this out, or turn --enable_kv_events off",
            unless=ON,
            only_with="enable_kv_events",
        ),
        "kv_events_queue_capacity": Ignored("the master drops no event for lack of room"),
        "kv_events_tenant_id": Ignored("as in Mooncake, an event has its key's tenant"),
        # Who leads, and what a new master knows
        "enable_ha etcd_endpoints ha_backend_connstring cluster_id": Honoured("--etcd"),
        "ha_leader_lease_ttl_sec": Honoured("--leader-lease"),
        "ha_backend_type": Refused(
            "masters are elected through etcd only; give --etcd_endpoints, or run one master without "
            "--enable_ha, which gets its directory back from the nodes after a restart",
            unless=("etcd",),
            only_with="enable_ha",
        ),
        "pod_name pod_namespace": Ignored("they belong to --ha_backend_type=k8s"),
        "enable_oplog enable_oplog_snapshot enable_snapshot enable_snapshot_restore": Honoured(
            "a new master always gets its directory back from the nodes"
        ),
        "snapshot_backup_dir": Honoured("--state-dir"),
        """batch_oplog_retry_timeout_sec oplog_batch_max_entries oplog_poll_interval_ms
        snapshot_catalog_backend_connstring snapshot_catalog_backend_type snapshot_catalog_store_connstring
        snapshot_catalog_store_type snapshot_child_timeout_seconds snapshot_chunk_object_count
        snapshot_interval_seconds snapshot_object_store_type snapshot_payload_backend_type
        snapshot_payload_store_type snapshot_retention_count""": Ignored(
            "the directory needs neither a log nor snapshots"
        ),
        # Features that kvferry lacks
        """max_retry_attempts max_total_finished_tasks max_total_pending_tasks max_total_processing_tasks
        pending_task_timeout_sec processing_task_timeout_sec weight_import_idle_timeout_ms
        weight_management_oplog_capability_confirmed""": Ignored("they tune calls that this package lacks"),
    },
    prefix="--",
)

#: `mooncake_client`'s flags.
CLIENT = Section(
    {
        **_COMMON_FLAGS,
        """host master_server_address metadata_server global_segment_size local_buffer_size protocol
        device_names tenant_id enable_offload enable_http_server http_port""": Honoured("as in setup"),
        "port": Honoured("where setup_dummy finds the process"),
        "start_offload_rpc_server": Honoured("a disk is read through its node's port, and has no other"),
        "threads": Ignored("Mooncake's RPC server"),
    },
    prefix="--",
)

#: The arguments of a store's `setup`, and the keys of its dict. That also has its callers' own keys.
SETUP = Section(
    {
        "local_hostname": Honoured("the node's name, and its address if that is this host's"),
        "master_server_addr master_server_address": Honoured("host:port or etcd://"),
        "metadata_server": Honoured("the master knows where nodes are, so a store never asks it"),
        "global_segment_size": Honoured("what the node lends"),
        "local_buffer_size": Honoured("bytes go straight to and from the caller's memory, so none is taken"),
        "protocol rdma_devices device_name engine": Honoured("the transport and its devices"),
        "enable_ssd_offload ssd_offload_path": Honoured("the node's disk"),
        "tenant_id": Honoured("the tenant"),
        "enable_client_http_server client_http_port": Honoured("serves /health and /metrics"),
        "ipc_socket_path": Ignored("setup_dummy needs no socket of its own"),
        "enable_ssd_prefetch ssd_prefetch_cooldown_sec ssd_prefetch_dedup_ttl_sec": Ignored(
            "the pace of moves between memory and disks"
        ),
        "enable_egm_store_pool": Refused(_NO_NVLINK),
        "egm_numa_nodes": Ignored("it belongs to enable_egm_store_pool"),
        "enable_embedded_master": Refused("run mooncake_master, or use kvferry.Store() with no master"),
    }
)

#: The values of `protocol` in a store's `setup` and an engine's `initialize`.
PROTOCOLS = Section(
    {
        "tcp rpc_only": Honoured("never RDMA"),
        "rdma": Honoured("RDMA where it works, and else TCP"),
        "ascend barex cxl efa hip maca musa nvlink nvlink_intra nvmeof sunrise_link ub ubshmem": Refused(
            "kvferry has no such transport; use 'rdma' or 'tcp'"
        ),
    }
)

#: The fields of `ReplicateConfig`.
REPLICATE = Section(
    {
        "replica_num": Honoured("the replicas, on different hosts"),
        "with_soft_pin soft_pin_action soft_pin_ttl_ms with_hard_pin": Honoured("the pin"),
        "preferred_segment preferred_segments": Honoured("nodes by their names or addresses"),
        "group_ids": Honoured("keys that are leased and evicted together"),
        "prefer_alloc_in_same_node": Honoured("a batch always stays on few nodes"),
        "nof_replica_num dfs_replica_num": Refused(_DISKS),
        "preferred_nof_segments": Ignored("it belongs to nof_replica_num"),
        "data_type": Ignored("a label; all values are treated alike"),
    }
)

#: The variables that `mooncake_master` reads.
MASTER_VARIABLES = Section(
    {
        "MC_STORE_CLUSTER_ID": Honoured("the cluster's name in etcd"),
        "MOONCAKE_SNAPSHOT_LOCAL_PATH": Honoured("--state-dir"),
        "MOONCAKE_ENABLE_DFS MOONCAKE_DFS_ENABLED": Refused("name the shared directory with --root_fs_dir"),
        "MOONCAKE_DFS_* MOONCAKE_DISTRIBUTED_* MOONCAKE_OSS_* MOONCAKE_S3_* MOONCAKE_KVCS_*": Ignored(
            "they belong to MOONCAKE_ENABLE_DFS and the distributed storage backend"
        ),
        "MOONCAKE_AWS_* MOONCAKE_MASTER_SERVICE_SNAPSHOT_TEST_SKIP_CLEANUP": Ignored(
            "the directory needs no snapshots"
        ),
    }
)

#: The variables that engines and stores read.
TRANSFER_VARIABLES = Section(
    {
        # Addresses
        "MC_TCP_BIND_ADDRESS": Honoured("the address that is listened on and announced"),
        "MC_RDMA_BIND_ADDRESS": Ignored("RDMA always takes its addresses from its own ports"),
        "MC_USE_IPV6": Honoured("an engine whose name has no address announces one of IPv6"),
        "MC_MIN_RPC_PORT MC_MAX_RPC_PORT MC_MIN_PRC_PORT MC_MAX_PRC_PORT": Honoured("the range of ports"),
        "MC_LEGACY_RPC_PORT_BINDING MC_HANDSHAKE_PORT": Honoured("listen on the name's port, or on that one"),
        "MC_METADATA_CLUSTER_ID MC_METADATA_HTTP_TOKEN": Honoured("for the metadata server"),
        "MC_REDIS_USERNAME MC_REDIS_PASSWORD MC_REDIS_DB_INDEX": Honoured("for a Redis metadata server"),
        "MC_METADATA_HTTP_ALLOW_INSECURE": Ignored("only KVFERRY_TOKEN=none opens a server to strangers"),
        "MC_DISABLE_METACACHE MC_TE_METADATA_REFRESH_INTERVAL_SECONDS": Ignored(
            "a peer's name is always looked up again after 2 s"
        ),
        # Transports and devices
        "MC_FORCE_TCP MC_FORCE_SHM MC_FORCE_HCA": Honoured("never RDMA, or only RDMA"),
        "MC_TE_FILTERS MC_CUSTOM_TOPO_JSON": Honoured("only the devices that they name are used"),
        "MC_GID_INDEX MC_IB_PORT MC_MTU MC_IB_TC MC_IB_SL MC_PKEY_INDEX MC_MAX_MR_SIZE": Honoured(
            "as in Mooncake"
        ),
        "MC_NUM_QP_PER_EP": Honoured("the queue pairs between two ports under load"),
        "MC_FORCE_MNNVL MC_ENABLE_MNNVL MC_INTRA_NVLINK MC_INTRANODE_NVLINK": Refused(
            _NO_NVLINK, overruled_by="MC_FORCE_TCP"
        ),
        "MC_USE_TENT MC_USE_TEV1": Ignored("they choose between Mooncake's two engines"),
        "MC_TENT_CONF": Refused(
            "that file is not read; name the devices in MC_TE_FILTERS, and leave this out",
            only_with="MC_USE_TENT",
        ),
        """MC_ENABLE_DEST_DEVICE_AFFINITY MC_ENABLE_HCA_PEER_AFFINITY MC_NIC_PEER_AFFINITY MC_PATH_ROUNDROBIN
        MC_AUTO_GID_MAX_RETRIES""": Ignored("kvferry tries which ports reach each other"),
        """MC_EFA_* MC_LIBFABRIC_PATH MC_CXL_* MC_NOF_* MC_HIP_* MC_USE_NVLINK_IPC
        MC_DEVICE_API_*""": Ignored("they belong to transports that are refused"),
        # Times, queues and logs
        "MC_TRANSFER_TIMEOUT": Honoured("the deadline of each call"),
        """MC_CONN_PAUSE_TTL_MS MC_CONTEXT_PAUSE_TTL_MS MC_ENABLE_PARALLEL_REG_MR MC_ENDPOINT_STORE_TYPE
        MC_FRAGMENT_RATIO MC_IB_PCI_RELAXED_ORDERING MC_MAX_CONCURRENT_REG_MR MC_MAX_CQE_PER_CTX
        MC_MAX_EP_PER_CTX MC_MAX_INLINE MC_MAX_SGE MC_MAX_WR MC_MIN_REG_SIZE MC_MLX5_QP_LAG_PORT_BALANCE
        MC_MLX5_QP_UDP_SPORTS MC_NUM_COMP_CHANNELS_PER_CTX MC_NUM_CQ_PER_CTX
        MC_RDMA_DATA_DIRECT* MC_RDMA_NOTIFY_* MC_RDMA_RAIL_PAUSE_SECONDS MC_RDMA_SIGNAL_INTERVAL
        MC_RDMA_WORKER_IDLE_SPIN_US MC_RETRY_CNT MC_SLICE_SIZE MC_SLICE_TIMEOUT MC_TRACK_RDMA_POSTED_SLICES
        MC_USE_RDMA_TWOSIDED MC_WORKERS_PER_CTX""": Ignored("Mooncake's RDMA transport"),
        """MC_NUM_TCP_IO_THREADS MC_TCP_ADMISSION_TIMEOUT_MS MC_TCP_ENABLE_CONNECTION_POOL
        MC_TCP_LANES_PER_PEER MC_TCP_MAX_* MC_TCP_PROGRESS_TIMEOUT_SEC MC_TCP_PROTO MC_TCP_SLICE_SIZE
        MC_TCP_STATUS_TIMEOUT_SEC""": Ignored("Mooncake's TCP transport"),
        """MC_HANDSHAKE_CONNECT_TIMEOUT MC_HANDSHAKE_LISTEN_BACKLOG MC_HANDSHAKE_MAX_*
        MC_RPC_CLIENT_IO_THREADS MC_RPC_CONNECT_TIMEOUT_MS MC_RPC_PROTOCOL MC_RPC_TIMEOUT_MS
        MC_STORE_RPC_CLIENT_IO_THREADS MC_TE_RPC_CLIENT_IO_THREADS""": Ignored(
            "Mooncake's control messages; kvferry's go over TCP to the same addresses"
        ),
        """MC_LOG_DIR MC_LOG_LEVEL MC_LOG_RDMA_SLICE_AFFINITY MC_YLT_LOG_LEVEL MC_TE_METRIC
        MC_TE_METRIC_INTERVAL_SECONDS""": Ignored("the log goes to standard error, at KVFERRY_LOG's level"),
    }
)

#: The variables that only stores read.
STORE_VARIABLES = Section(
    {
        "MC_STORE_CLIENT_MIN_PORT MC_STORE_CLIENT_MAX_PORT": Honoured("a node's range of ports"),
        "MC_MS_AUTO_DISC MC_MS_FILTERS": Honoured("use all devices, or only those named"),
        "MOONCAKE_HOST_ID": Ignored("the containers of one machine always count as one host"),
        "MOONCAKE_ENABLE_EMBEDDED_MASTER": SETUP.rules["enable_embedded_master"],
        "MOONCAKE_STORE_CHECKSUM": Refused(
            "kvferry checks every value that it reads from a disk, but none in memory; leave this out"
        ),
        "MOONCAKE_STORE_BACKEND": Ignored("it chooses between Mooncake's two stores"),
        "MOONCAKE_STORAGE_ROOT_DIR": Ignored("Mooncake has dropped it for the master's --root_fs_dir"),
        """MC_DISABLE_MMAP_ARENA MC_MMAP_ARENA_POOL_SIZE MC_STORE_HUGEPAGE_SIZE MC_STORE_USE_HUGEPAGE
        MC_STORE_HCA_AFFINITY MC_STORE_HCA_NUMA_SEGMENTS MC_STORE_NUMA_SOCKET_ID MC_STORE_REGISTER_SPDK
        MC_STORE_PIN_MEMORY_MAX_BYTES MC_STORE_PINNED_RESTORE_ARENA_SIZE_BYTES""": Ignored(
            "Mooncake's allocator"
        ),
        "MC_STORE_LOCAL_HOT_* MC_STORE_MEMCPY MC_STORE_REPLICA_SCORING MC_FILEREAD_WORKERS": Ignored(
            "the speed of reads"
        ),
        "MC_STORE_CLIENT_METRIC*": Ignored("a line of figures in the log"),
        "MC_STORE_CLIENT_SETUP_RETRIES": Ignored("a node always finds a free port"),
    }
)

#: The variables that a store with a disk reads.
DISK_VARIABLES = Section(
    {
        "MOONCAKE_OFFLOAD_FILE_STORAGE_PATH": Honoured("the disk's directory"),
        """MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES MOONCAKE_OFFLOAD_BUCKET_MAX_TOTAL_SIZE
        MOONCAKE_BUCKET_MAX_TOTAL_SIZE MOONCAKE_OFFLOAD_BUCKET_MAX_PHYSICAL_BYTES""": Honoured(
            "the smallest is the disk's size"
        ),
        "MOONCAKE_OFFLOAD_STORAGE_BACKEND_DESCRIPTOR": Refused(
            f"kvferry keeps values in a directory; leave this out, and {_DISKS}",
            unless=tuple(f"{it}_storage_backend" for it in ("bucket", "file_per_key", "offset_allocator")),
        ),
        """MOONCAKE_OFFLOAD_BUCKET_EVICTION_POLICY MOONCAKE_BUCKET_EVICTION_POLICY
        MOONCAKE_OFFSET_EVICTION_POLICY""": Refused(_DISK_IS_A_LOG, unless=("fifo", "lru")),
        "MOONCAKE_OFFLOAD_ENABLE_EVICTION": Refused(_DISK_IS_A_LOG, unless=ON),
        "MOONCAKE_OFFSET_PERSIST_MODE MOONCAKE_OFFSET_RECORD_CRC": Honoured(
            "a disk's values always outlast a restart, and have checksums"
        ),
        """MOONCAKE_OFFLOAD_ENABLE_DISK_WATERMARK_EVICTION MOONCAKE_OFFLOAD_DISK_EVICTION_*
        MOONCAKE_DISK_EVICTION_* MOONCAKE_OFFSET_HIGH_RATIO MOONCAKE_OFFSET_LOW_RATIO
        MOONCAKE_OFFSET_MAX_EVICT_PER_OFFLOAD""": Ignored("a disk drops values only when it is full"),
        """MOONCAKE_OFFLOAD_BUCKET_DISK_SCAN_CACHE_MS MOONCAKE_OFFLOAD_BUCKET_KEYS_LIMIT
        MOONCAKE_OFFLOAD_BUCKET_SIZE_LIMIT_BYTES MOONCAKE_OFFLOAD_CLIENT_BUFFER_GC_*
        MOONCAKE_OFFLOAD_FLUSH_PARTIAL_BUCKETS MOONCAKE_OFFLOAD_FSDIR
        MOONCAKE_OFFLOAD_HEARTBEAT_INTERVAL_SECONDS MOONCAKE_OFFLOAD_LOCAL_BUFFER_SIZE_BYTES
        MOONCAKE_OFFLOAD_SCANMETA_ITERATOR_KEYS_LIMIT MOONCAKE_SCANMETA_ITERATOR_KEYS_LIMIT
        MOONCAKE_OFFLOAD_TOTAL_KEYS_LIMIT MOONCAKE_OFFLOAD_USE_URING MOONCAKE_USE_URING
        MOONCAKE_OFFSET_MAX_CAPACITY_NODES MOONCAKE_OFFSET_PERSIST_INTERVAL_SECONDS""": Ignored(
            "Mooncake's files, indexes and buffers"
        ),
        "MOONCAKE_NVME_KV_*": Ignored("they belong to a storage backend that is refused"),
    }
)

#: The variables that reach this package as arguments, if at all.
CALLERS_VARIABLES = Section(
    {
        """MOONCAKE_CONFIG_PATH MOONCAKE_MASTER MOONCAKE_LOCAL_HOSTNAME MOONCAKE_TE_META_DATA_SERVER
        MOONCAKE_GLOBAL_SEGMENT_SIZE MOONCAKE_LOCAL_BUFFER_SIZE MOONCAKE_PROTOCOL MOONCAKE_DEVICE
        MOONCAKE_TENANT_ID MOONCAKE_OFFLOAD_ENABLED MOONCAKE_ENABLE_CLIENT_HTTP_SERVER
        MOONCAKE_CLIENT_HTTP_PORT""": Honoured("the store service and the inference servers read them"),
        """MOONCAKE_CHECK_SERVER MOONCAKE_CLIENT MOONCAKE_EGM_NUMA_NODES MOONCAKE_ENABLE_EGM_STORE_POOL
        MOONCAKE_ENABLE_SSD_OFFLOAD MOONCAKE_HBM_SEGMENT_SIZE MOONCAKE_MASTER_METRICS_PORT
        MOONCAKE_PREFERRED_SEGMENT MOONCAKE_REQUESTER_LOCAL_HOSTNAME MOONCAKE_STANDALONE_STORAGE
        MC_TE_DEVICE MC_TE_PROTOCOL""": Honoured("the inference servers read them"),
        "MOONCAKE*_SERVICE_HOST MOONCAKE*_SERVICE_PORT* MOONCAKE*_PORT_*_TCP* MOONCAKE_MASTER_PORT": Honoured(
            "Kubernetes sets them for a service of that name"
        ),
        "MOONCAKE_EP_*": Ignored("they belong to modules that this package lacks"),
    }
)

VARIABLES = MASTER_VARIABLES, TRANSFER_VARIABLES, STORE_VARIABLES, DISK_VARIABLES, CALLERS_VARIABLES
