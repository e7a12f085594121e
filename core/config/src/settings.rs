//! Every setting. `docs/configuration.md` says what each means, and a test keeps its rows in step with this table.
//!
//! A row names its flag and its variables only where they break the rule: a server's setting `disk_size` has the flag
//! `--disk-size`, and the row `DISK_SIZE` has the variable `KVFERRY_DISK_SIZE`.

use crate::Reader::{Master, Mooncake, Node, Process, Servers};
use crate::Setting;
use crate::value::Kind;

macro_rules! table {
    ($($id:ident = $setting:expr,)+) => {
        $(pub static $id: Setting = $setting.or_variables(&[concat!("KVFERRY_", stringify!($id))]);)+
        pub static ALL: &[&Setting] = &[$(&$id),+];
    };
}

const PORT_NUMBER: Kind = Kind::Number(0, u16::MAX as u64);

table![
    MASTER = Setting::new("master", Node, Kind::Master)
        .variables(&["KVFERRY_MASTER", "MOONCAKE_MASTER"])
        .keys(&["master_server_address", "master_server_addr"]),
    LEND = Setting::new("lend", Node, Kind::Size)
        .variables(&["KVFERRY_LEND", "MOONCAKE_GLOBAL_SEGMENT_SIZE"])
        .keys(&["global_segment_size"]),
    DISK = Setting::new("disk", Node, Kind::Path),
    DISK_SIZE = Setting::new("disk_size", Node, Kind::Size).otherwise("half of what is free there"),
    POOL_FILE = Setting::new("pool_file", Node, Kind::Path),
    HOST = Setting::new("host", Node, Kind::Address)
        .variables(&["KVFERRY_HOST", "MOONCAKE_LOCAL_HOSTNAME"])
        .keys(&["local_hostname"])
        .otherwise("its address on the route to the master"),
    PORT = Setting::new("port", Node, PORT_NUMBER).otherwise("a free one"),
    TRANSPORT = Setting::new("transport", Node, Kind::Transport).default("auto"),
    DEVICES = Setting::new("devices", Node, Kind::Devices)
        .variables(&["KVFERRY_DEVICES", "MOONCAKE_DEVICE"])
        .keys(&["device_name", "rdma_devices"])
        .otherwise("all that are active"),
    CONNECT_TIMEOUT = Setting::new("connect_timeout", Node, Kind::Time).default("3s"),
    DRAIN_TIMEOUT = Setting::new("drain_timeout", Node, Kind::Time).default("20s"),
    NODE_ADMIN_PORT =
        Setting::new("node_admin_port", Node, PORT_NUMBER).with_flag("admin-port").otherwise("none"),
    MASTER_HOST = Setting::new("master_host", Master, Kind::Address).with_flag("host").otherwise("all"),
    MASTER_PORT = Setting::new("master_port", Master, PORT_NUMBER).with_flag("port").default("50051"),
    ADMIN_PORT = Setting::new("admin_port", Master, PORT_NUMBER)
        .variables(&["KVFERRY_ADMIN_PORT", "MOONCAKE_MASTER_METRICS_PORT"])
        .keys(&["master_metrics_port"])
        .default("9003"),
    ADMIN_HOST = Setting::new("admin_host", Master, Kind::Address).otherwise("the same as master_host"),
    MOONCAKE_METRICS = Setting::new("mooncake_metrics", Master, Kind::Switch).default("false"),
    NO_ADMIN = Setting::new("no_admin", Master, Kind::Switch).default("false"),
    LEASE = Setting::new("lease", Master, Kind::Time).default("10s"),
    SOFT_PIN = Setting::new("soft_pin", Master, Kind::Time).default("30m"),
    LONGEST_SOFT_PIN = Setting::new("longest_soft_pin", Master, Kind::Time).otherwise("a year"),
    FIRM_SOFT_PINS = Setting::new("firm_soft_pins", Master, Kind::Switch).default("false"),
    NODE_TTL = Setting::new("node_ttl", Master, Kind::Time).default("10s"),
    EVICTION = Setting::new("eviction", Master, Kind::OneOf(&["adaptive", "lru"])).default("adaptive"),
    PLACEMENT = Setting::new("placement", Master, Kind::OneOf(&["spread", "local-first"])).default("spread"),
    REQUIRE_SPILL = Setting::new("require_spill", Master, Kind::Switch).default("false"),
    NODE_DISK = Setting::new("node_disk", Master, Kind::Text),
    NODE_DISK_SIZE =
        Setting::new("node_disk_size", Master, Kind::Size).otherwise("half of what is free there"),
    QUOTA_FILE = Setting::new("quota_file", Master, Kind::Text),
    STATE_DIR = Setting::new("state_dir", Master, Kind::Path).otherwise("~/.local/state/kvferry"),
    ETCD = Setting::new("etcd", Master, Kind::Etcd),
    LEADER_LEASE = Setting::new("leader_lease", Master, Kind::Time).default("5s"),
    ANNOUNCE = Setting::new("announce", Master, Kind::Address).otherwise("its address on the route to etcd"),
    KV_EVENTS = Setting::new("kv_events", Master, Kind::Text),
    KV_EVENTS_REPLAY = Setting::new("kv_events_replay", Master, Kind::Text),
    KV_EVENTS_BACKEND_ID = Setting::new("kv_events_backend_id", Master, Kind::Text).default("kvferry"),
    KV_EVENTS_MODEL_NAME = Setting::new("kv_events_model_name", Master, Kind::Text),
    KV_EVENTS_BLOCK_SIZE = Setting::new("kv_events_block_size", Master, Kind::Number(0, u32::MAX as u64)),
    KV_EVENTS_ADDITIONAL_SALT = Setting::new("kv_events_additional_salt", Master, Kind::Text),
    KV_EVENTS_LORA_NAME = Setting::new("kv_events_lora_name", Master, Kind::Text),
    KV_EVENTS_DP_RANK =
        Setting::new("kv_events_dp_rank", Master, Kind::Number(0, u32::MAX as u64)).default("0"),
    KV_EVENTS_NO_LEGACY_FIELDS =
        Setting::new("kv_events_no_legacy_fields", Master, Kind::Switch).default("false"),
    NO_PIN = Setting::new("no_pin", Servers, Kind::Switch).default("false"),
    SHARDS = Setting::new("shards", Process, Kind::Number(1, 256))
        .with_flag("shards")
        .otherwise("one for each core, up to 8 in a node and 4 in Python"),
    BIND = Setting::new("bind", Process, Kind::Address).with_flag("bind"),
    PORTS = Setting::new("ports", Process, Kind::Ports).with_flag("ports").otherwise("anywhere"),
    TOKEN = Setting::new("token", Process, Kind::Token).otherwise("the one in token_file"),
    TOKEN_FILE = Setting::new("token_file", Process, Kind::Path)
        .otherwise("~/.config/kvferry/token, which is created if it is missing"),
    TLS_DIR = Setting::new("tls_dir", Process, Kind::Path).otherwise("none, so nothing is encrypted"),
    ETCD_TLS_DIR = Setting::new("etcd_tls_dir", Process, Kind::Path),
    ETCD_USER = Setting::new("etcd_user", Process, Kind::Text),
    ETCD_PASSWORD = Setting::new("etcd_password", Process, Kind::Password),
    LOG = Setting::new("log", Process, Kind::OneOf(&["off", "error", "warn", "info", "debug", "trace"]))
        .otherwise("info for servers and the choice of RDMA rails, else warn"),
    METRICS = Setting::new("metrics", Process, Kind::Text),
    LOG_FORMAT = Setting::new("log_format", Process, Kind::OneOf(&["text", "json"])).default("text"),
    DRIVER = Setting::new("driver", Process, Kind::OneOf(&["io_uring", "epoll"])).otherwise("probed"),
    SOCKET_DIR = Setting::new("socket_dir", Process, Kind::Path),
    GPU_BATCH = Setting::new("gpu_batch", Process, Kind::Number(0, 1)).default("1"),
    GPU_KERNEL = Setting::new("gpu_kernel", Process, Kind::Number(0, 1)).default("1"),
    GPU_LOCK = Setting::new("gpu_lock", Process, Kind::Number(0, 1)).default("1"),
    GPU_IPC = Setting::new("gpu_ipc", Process, Kind::Number(0, 1)).default("1"),
    TCP_CONGESTION = Setting::new("tcp_congestion", Process, Kind::Text)
        .otherwise("the host's, but CUBIC in place of BBR"),
    TCP_ZERO_COPY = Setting::new("tcp_zero_copy", Process, Kind::Number(0, 1)).default("1"),
    CLUSTER_ID = Setting::new("cluster_id", Process, Kind::Text)
        .variables(&["MC_STORE_CLUSTER_ID"])
        .default("mooncake_cluster"),
    FORCE_TCP = Setting::new("force_tcp", Process, Kind::Presence).variables(&["MC_FORCE_TCP"]),
    FORCE_RDMA = Setting::new("force_rdma", Process, Kind::Presence).variables(&["MC_FORCE_HCA"]),
    GID_INDEX = Setting::new("gid_index", Process, Kind::Pin(0, 255))
        .variables(&["MC_GID_INDEX"])
        .otherwise("the best that works"),
    IB_PORT = Setting::new("ib_port", Process, Kind::Pin(1, 255)).variables(&["MC_IB_PORT"]),
    MTU = Setting::new("mtu", Process, Kind::Mtu).variables(&["MC_MTU"]),
    TRAFFIC_CLASS = Setting::new("traffic_class", Process, Kind::Pin(0, 255))
        .variables(&["MC_IB_TC"])
        .otherwise("the port's own, or else 0"),
    SERVICE_LEVEL =
        Setting::new("service_level", Process, Kind::Pin(0, 15)).variables(&["MC_IB_SL"]).default("0"),
    PARTITION =
        Setting::new("pkey_index", Process, Kind::Pin(0, 65535)).variables(&["MC_PKEY_INDEX"]).default("0"),
    LARGEST_REGION =
        Setting::new("largest_region", Process, Kind::Pin(4096, u64::MAX)).variables(&["MC_MAX_MR_SIZE"]),
    QUEUE_PAIRS = Setting::new("queue_pairs", Process, Kind::Pin(1, 16))
        .variables(&["MC_NUM_QP_PER_EP"])
        .otherwise("by the port's rate and cables"),
    RDMA_TIMEOUT_MS = Setting::new("rdma_timeout_ms", Process, Kind::Pin(100, 60_000)).default("3700"),
    TOPOLOGY_FILE = Setting::new("topology_file", Process, Kind::Path).variables(&["MC_CUSTOM_TOPO_JSON"]),
    PEERMEM_FIRST = Setting::new("peermem_first", Process, Kind::Switch)
        .variables(&["WITH_NVIDIA_PEERMEM"])
        .default("false"),
    CONFIG_PATH = Setting::new("config_path", Mooncake, Kind::Path)
        .variables(&["MOONCAKE_CONFIG_PATH", "SGLANG_HICACHE_MOONCAKE_CONFIG_PATH"]),
    PROTOCOL = Setting::new("protocol", Mooncake, Kind::Protocol).variables(&["MOONCAKE_PROTOCOL"]),
    TENANT = Setting::new("tenant", Mooncake, Kind::Text)
        .variables(&["MOONCAKE_TENANT_ID"])
        .keys(&["tenant_id"])
        .default("default"),
    LOCAL_BUFFER_SIZE =
        Setting::new("local_buffer_size", Mooncake, Kind::Size).variables(&["MOONCAKE_LOCAL_BUFFER_SIZE"]),
    METADATA_SERVER = Setting::new("metadata_server", Mooncake, Kind::Metadata)
        .variables(&["MOONCAKE_TE_META_DATA_SERVER"])
        .default("P2PHANDSHAKE"),
    METADATA_BACKEND =
        Setting::new("metadata_backend", Mooncake, Kind::OneOf(&["etcd", "redis", "http"])).default("etcd"),
    METADATA_CLUSTER_ID =
        Setting::new("metadata_cluster_id", Mooncake, Kind::Text).variables(&["MC_METADATA_CLUSTER_ID"]),
    LEGACY_PORTS =
        Setting::new("legacy_ports", Mooncake, Kind::Presence).variables(&["MC_LEGACY_RPC_PORT_BINDING"]),
    PREFILL_URL = Setting::new("prefill_url", Mooncake, Kind::Peer),
    DECODE_URL = Setting::new("decode_url", Mooncake, Kind::Peer),
];

/// Keys that vLLM, SGLang, LMCache or Mooncake act on themselves.
pub(crate) const FOREIGN_KEYS: &[&str] = &[
    "check_server",
    "client_http_port",
    "client_server_address",
    "device_name_per_gpu",
    "egm_numa_nodes",
    "enable_client_http_server",
    "enable_egm_store_pool",
    "enable_group_semantics",
    "enable_offload",
    "enable_ssd_offload",
    "extra_backend_tag",
    "hbm_segment_size",
    "mode",
    "mooncake_prefer_local_alloc",
    "ssd_offload_path",
    "standalone_storage",
    "storage_root_dir",
    "transfer_timeout",
];

/// The same for variables, with those that only the `mooncake` package reads.
pub(crate) const FOREIGN_VARIABLES: &[&str] = &[
    "MC_MAX_PRC_PORT",
    "MC_MAX_RPC_PORT",
    "MC_MIN_PRC_PORT",
    "MC_MIN_RPC_PORT",
    "MC_REDIS_DB_INDEX",
    "MC_REDIS_PASSWORD",
    "MC_REDIS_USERNAME",
    "MC_STORE_CLIENT_MAX_PORT",
    "MC_STORE_CLIENT_MIN_PORT",
    "MC_TE_DEVICE",
    "MC_TE_PROTOCOL",
    "MC_TRANSFER_TIMEOUT",
    "MOONCAKE_CHECK_SERVER",
    "MOONCAKE_CLIENT",
    "MOONCAKE_CLIENT_HTTP_PORT",
    "MOONCAKE_EGM_NUMA_NODES",
    "MOONCAKE_ENABLE_CLIENT_HTTP_SERVER",
    "MOONCAKE_ENABLE_EGM_STORE_POOL",
    "MOONCAKE_ENABLE_SSD_OFFLOAD",
    "MOONCAKE_HBM_SEGMENT_SIZE",
    "MOONCAKE_OFFLOAD_ENABLED",
    "MOONCAKE_OFFLOAD_FILE_STORAGE_PATH",
    "MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES",
    "MOONCAKE_PREFERRED_SEGMENT",
    "MOONCAKE_REQUESTER_LOCAL_HOSTNAME",
    "MOONCAKE_STANDALONE_STORAGE",
];
