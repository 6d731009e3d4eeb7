//! The reserved keys and directives, named as in PMIx without the `PMIX_` prefix.

use std::ffi::CStr;

use super::table::c_str;

/// Returns whether PMIx reserves `key`.
pub fn is_reserved(key: &str) -> bool {
    key.starts_with("pmix")
}

/// Returns the key whose C name is `name`: `"pmix.job.size"` for `"PMIX_JOB_SIZE"`.
pub fn from_name(name: &str) -> Option<&'static CStr> {
    ALL.iter().find(|(candidate, _)| candidate.to_bytes() == name.as_bytes()).map(|&(_, key)| key)
}

/// Returns the C name of `key`: `"PMIX_JOB_SIZE"` for `"pmix.job.size"`.
pub fn name_of(key: &str) -> Option<&'static CStr> {
    ALL.iter().find(|(_, candidate)| candidate.to_bytes() == key.as_bytes()).map(|&(name, _)| name)
}

macro_rules! keys {
    ($($name:ident = $key:literal,)*) => {
        $(
            #[doc = concat!("`PMIX_", stringify!($name), "`")]
            pub const $name: &str = $key;
        )*

        /// The C name and the string of every key in this module.
        pub static ALL: &[(&CStr, &CStr)] =
            &[$((c_str!("PMIX_", stringify!($name)), c_str!($key))),*];
    };
}

keys! {
    // The session and the job
    CLUSTER_ID = "pmix.clid",
    SESSION_ID = "pmix.session.id",
    UNIV_SIZE = "pmix.univ.size",
    MAX_PROCS = "pmix.max.size",
    NSPACE = "pmix.nspace",
    JOBID = "pmix.jobid",
    JOB_SIZE = "pmix.job.size",
    JOB_NUM_APPS = "pmix.job.napps",
    NPROC_OFFSET = "pmix.offset",
    NUM_SLOTS = "pmix.num.slots",
    NUM_NODES = "pmix.num.nodes",
    NUM_ALLOCATED_NODES = "pmix.num.anodes",
    NODE_LIST = "pmix.nlist",
    ALLOCATED_NODELIST = "pmix.alist",
    NODE_MAP = "pmix.nmap",
    NODE_MAP_RAW = "pmix.nmap.raw",
    PROC_MAP = "pmix.pmap",
    PROC_MAP_RAW = "pmix.pmap.raw",
    ANL_MAP = "pmix.anlmap",
    RM_NAME = "pmix.rm.name",
    RM_VERSION = "pmix.rm.version",
    SERVER_NSPACE = "pmix.srv.nspace",
    SERVER_RANK = "pmix.srv.rank",
    SERVER_URI = "pmix.srvr.uri",
    CMD_LINE = "pmix.cmd.line",
    JOB_RECOVERABLE = "pmix.recover",
    JOB_CONTINUOUS = "pmix.continuous",

    // An application
    APPNUM = "pmix.appnum",
    APP_SIZE = "pmix.app.size",
    APPLDR = "pmix.aldr",
    APP_ARGV = "pmix.app.argv",
    WDIR = "pmix.wdir",
    PSET_NAME = "pmix.pset.nm",
    PSET_NAMES = "pmix.pset.nms",
    PSET_MEMBERS = "pmix.pset.mems",

    // A node
    HOSTNAME = "pmix.hname",
    HOSTNAME_ALIASES = "pmix.alias",
    NODEID = "pmix.nodeid",
    NODE_SIZE = "pmix.node.size",
    LOCAL_SIZE = "pmix.local.size",
    LOCALLDR = "pmix.lldr",
    LOCAL_PEERS = "pmix.lpeers",
    LOCAL_PROCS = "pmix.lprocs",
    LOCAL_CPUSETS = "pmix.lcpus",
    NODE_OVERSUBSCRIBED = "pmix.ndosub",
    AVAIL_PHYS_MEMORY = "pmix.pmem",
    TMPDIR = "pmix.tmpdir",
    NSDIR = "pmix.nsdir",
    TDIR_RMCLEAN = "pmix.tdir.rmclean",

    // A process
    PROCID = "pmix.procid",
    RANK = "pmix.rank",
    GLOBAL_RANK = "pmix.grank",
    APP_RANK = "pmix.apprank",
    LOCAL_RANK = "pmix.lrank",
    NODE_RANK = "pmix.nrank",
    PACKAGE_RANK = "pmix.pkgrank",
    PROC_PID = "pmix.ppid",
    PROCDIR = "pmix.pdir",
    REINCARNATION = "pmix.reinc",
    SPAWNED = "pmix.spawned",
    PARENT_ID = "pmix.parent",
    EXIT_CODE = "pmix.exit.code",
    USERID = "pmix.euid",
    GRPID = "pmix.egid",

    // Topology and devices
    CPUSET = "pmix.cpuset",
    CPUSET_BITMAP = "pmix.bitmap",
    LOCALITY = "pmix.loc",
    LOCALITY_STRING = "pmix.locstr",
    TOPOLOGY2 = "pmix.topo2",
    LOCAL_TOPO = "pmix.ltopo",
    HWLOC_SHMEM_ADDR = "pmix.hwlocaddr",
    HWLOC_SHMEM_SIZE = "pmix.hwlocsize",
    HWLOC_SHMEM_FILE = "pmix.hwlocfile",
    HWLOC_XML_V1 = "pmix.hwlocxml1",
    HWLOC_XML_V2 = "pmix.hwlocxml2",
    DEVICE_DISTANCES = "pmix.dev.dist",
    DEVICE_TYPE = "pmix.dev.type",
    DEVICE_ID = "pmix.dev.id",

    // Init and Finalize
    PROGRAMMING_MODEL = "pmix.pgm.model",
    MODEL_LIBRARY_NAME = "pmix.mdl.name",
    MODEL_LIBRARY_VERSION = "pmix.mld.vrs",
    THREADING_MODEL = "pmix.threads",
    EXTERNAL_PROGRESS = "pmix.evext",
    EMBED_BARRIER = "pmix.embed.barrier",

    // Put, Get and Fence
    TIMEOUT = "pmix.timeout",
    OPTIONAL = "pmix.optional",
    IMMEDIATE = "pmix.immediate",
    WAIT = "pmix.wait",
    DATA_SCOPE = "pmix.scope",
    QUALIFIED_VALUE = "pmix.qual.val",
    GET_STATIC_VALUES = "pmix.get.static",
    GET_POINTER_VALUES = "pmix.get.pntrs",
    GET_REFRESH_CACHE = "pmix.get.refresh",
    SESSION_INFO = "pmix.ssn.info",
    JOB_INFO = "pmix.job.info",
    APP_INFO = "pmix.app.info",
    NODE_INFO = "pmix.node.info",
    COLLECT_DATA = "pmix.collect",
    COLLECT_GENERATED_JOB_INFO = "pmix.collect.gen",

    // Groups
    GROUP_ID = "pmix.grp.id",
    GROUP_LEADER = "pmix.grp.ldr",
    GROUP_OPTIONAL = "pmix.grp.opt",
    GROUP_NOTIFY_TERMINATION = "pmix.grp.notterm",
    GROUP_FT_COLLECTIVE = "pmix.grp.ftcoll",
    GROUP_MEMBERSHIP = "pmix.grp.mbrs",
    GROUP_ASSIGN_CONTEXT_ID = "pmix.grp.actxid",
    GROUP_CONTEXT_ID = "pmix.grp.ctxid",
    GROUP_LOCAL_ONLY = "pmix.grp.lcl",
    GROUP_ENDPT_DATA = "pmix.grp.endpt",
    GROUP_NAMES = "pmix.pgrp.nm",
    GROUP_INFO = "pmix.grp.info",
    GROUP_INFO_ARRAY = "pmix.grp.infoarray",
    GROUP_LOCAL_CID = "pmix.grp.lclid",
    GROUP_ADD_MEMBERS = "pmix.grp.add",
    GROUP_BOOTSTRAP = "pmix.grp.btstrp",
    GROUP_JOB_INFO = "pmix.grp.jinfo",
    GROUP_FINAL_MEMBERSHIP_ORDER = "pmix.grp.finord",

    // Events
    EVENT_HDLR_NAME = "pmix.evname",
    EVENT_HDLR_FIRST = "pmix.evfirst",
    EVENT_HDLR_LAST = "pmix.evlast",
    EVENT_HDLR_FIRST_IN_CATEGORY = "pmix.evfirstcat",
    EVENT_HDLR_LAST_IN_CATEGORY = "pmix.evlastcat",
    EVENT_HDLR_BEFORE = "pmix.evbefore",
    EVENT_HDLR_AFTER = "pmix.evafter",
    EVENT_HDLR_PREPEND = "pmix.evprepend",
    EVENT_HDLR_APPEND = "pmix.evappend",
    EVENT_CUSTOM_RANGE = "pmix.evrange",
    EVENT_AFFECTED_PROC = "pmix.evproc",
    EVENT_AFFECTED_PROCS = "pmix.evaffected",
    EVENT_NON_DEFAULT = "pmix.evnondef",
    EVENT_RETURN_OBJECT = "pmix.evobject",
    EVENT_DO_NOT_CACHE = "pmix.evnocache",
    EVENT_SILENT_TERMINATION = "pmix.evsilentterm",
    EVENT_PROXY = "pmix.evproxy",
    EVENT_TEXT_MESSAGE = "pmix.evtext",
    EVENT_TIMESTAMP = "pmix.evtstamp",
    EVENT_ONESHOT = "pmix.evone",
    EVENT_STAYS_LOCAL = "pmix.evlocal",
    EVENT_TERMINATE_SESSION = "pmix.evterm.sess",
    EVENT_TERMINATE_JOB = "pmix.evterm.job",
    EVENT_TERMINATE_NODE = "pmix.evterm.node",
    EVENT_TERMINATE_PROC = "pmix.evterm.proc",
    EVENT_ACTION_TIMEOUT = "pmix.evtimeout",
    RANGE = "pmix.range",
    JOB_TERM_STATUS = "pmix.job.term.status",
    PROC_TERM_STATUS = "pmix.proc.term.status",
    PROC_STATE_STATUS = "pmix.proc.state",

    // Publish and Lookup
    PERSISTENCE = "pmix.persist",
    ACCESS_PERMISSIONS = "pmix.aperms",
    ACCESS_USERIDS = "pmix.auids",
    ACCESS_GRPIDS = "pmix.agids",

    // Spawn
    HOST = "pmix.host",
    HOSTFILE = "pmix.hostfile",
    ADD_HOST = "pmix.addhost",
    ADD_HOSTFILE = "pmix.addhostfile",
    PREFIX = "pmix.prefix",
    PERSONALITY = "pmix.pers",
    MAPBY = "pmix.mapby",
    RANKBY = "pmix.rankby",
    BINDTO = "pmix.bindto",
    PPR = "pmix.ppr",
    DISPLAY_MAP = "pmix.dispmap",
    PRELOAD_BIN = "pmix.preloadbin",
    PRELOAD_FILES = "pmix.preloadfiles",
    STDIN_TGT = "pmix.stdin",
    FWD_STDIN = "pmix.fwd.stdin",
    FWD_STDOUT = "pmix.fwd.stdout",
    FWD_STDERR = "pmix.fwd.stderr",
    NOTIFY_COMPLETION = "pmix.notecomp",
    NOTIFY_JOB_EVENTS = "pmix.note.jev",
    NOTIFY_PROC_TERMINATION = "pmix.noteproc",
    NOTIFY_PROC_ABNORMAL_TERMINATION = "pmix.noteabproc",
    SET_ENVAR = "pmix.envar.set",
    ADD_ENVAR = "pmix.envar.add",
    UNSET_ENVAR = "pmix.envar.unset",
    PREPEND_ENVAR = "pmix.envar.prepnd",
    APPEND_ENVAR = "pmix.envar.appnd",

    // Queries
    QUERY_SUPPORTED_KEYS = "pmix.qry.keys",
    QUERY_NAMESPACES = "pmix.qry.ns",
    QUERY_NAMESPACE_INFO = "pmix.qry.nsinfo",
    QUERY_JOB_STATUS = "pmix.qry.jst",
    QUERY_PROC_TABLE = "pmix.qry.ptable",
    QUERY_LOCAL_PROC_TABLE = "pmix.qry.lptable",
    QUERY_NUM_PSETS = "pmix.qry.psetnum",
    QUERY_PSET_NAMES = "pmix.qry.psets",
    QUERY_PSET_MEMBERSHIP = "pmix.qry.pmems",
    QUERY_NUM_GROUPS = "pmix.qry.pgrpnum",
    QUERY_GROUP_NAMES = "pmix.qry.pgrp",
    QUERY_GROUP_MEMBERSHIP = "pmix.qry.pgrpmems",
    QUERY_QUALIFIERS = "pmix.qry.quals",
    QUERY_RESULTS = "pmix.qry.res",
    QUERY_REFRESH_CACHE = "pmix.qry.rfsh",
    QUERY_STABLE_ABI_VERSION = "pmix.qry.stabiver",
    QUERY_PROVISIONAL_ABI_VERSION = "pmix.qry.prabiver",

    // Log
    LOG_SOURCE = "pmix.log.source",
    LOG_STDERR = "pmix.log.stderr",
    LOG_STDOUT = "pmix.log.stdout",
    LOG_SYSLOG = "pmix.log.syslog",
    LOG_ONCE = "pmix.log.once",
    LOG_AGG = "pmix.log.agg",
    LOG_KEY = "pmix.log.key",
    LOG_VAL = "pmix.log.val",

    // Job control
    JOB_CTRL_ID = "pmix.jctrl.id",
    JOB_CTRL_PAUSE = "pmix.jctrl.pause",
    JOB_CTRL_RESUME = "pmix.jctrl.resume",
    JOB_CTRL_KILL = "pmix.jctrl.kill",
    JOB_CTRL_SIGNAL = "pmix.jctrl.sig",
    JOB_CTRL_TERMINATE = "pmix.jctrl.term",
    REGISTER_CLEANUP = "pmix.reg.cleanup",
    REGISTER_CLEANUP_DIR = "pmix.reg.cleanupdir",
    CLEANUP_RECURSIVE = "pmix.clnup.recurse",
    CLEANUP_EMPTY = "pmix.clnup.empty",
    CLEANUP_IGNORE = "pmix.clnup.ignore",
    CLEANUP_LEAVE_TOPDIR = "pmix.clnup.lvtop",

    // Monitoring
    MONITOR_ID = "pmix.monitor.id",
    MONITOR_CANCEL = "pmix.monitor.cancel",
    MONITOR_APP_CONTROL = "pmix.monitor.appctrl",
    MONITOR_HEARTBEAT = "pmix.monitor.mbeat",
    MONITOR_HEARTBEAT_TIME = "pmix.monitor.btime",
    MONITOR_HEARTBEAT_DROPS = "pmix.monitor.bdrop",
    SEND_HEARTBEAT = "pmix.monitor.beat",

    // Credentials
    CREDENTIAL = "pmix.cred",
    CRED_TYPE = "pmix.sec.ctype",

    // Debuggers
    DEBUG_STOP_ON_EXEC = "pmix.dbg.exec",
    DEBUG_STOP_IN_INIT = "pmix.dbg.init",
    DEBUG_STOP_IN_APP = "pmix.dbg.notify",
    LAUNCHER = "pmix.tool.launcher",
    LAUNCH_DIRECTIVES = "pmix.lnch.dirs",
    MYSERVER_URI = "pmix.mysrvr.uri",
    WAIT_FOR_CONNECTION = "pmix.wait.conn",
    DEBUGGER_DAEMONS = "pmix.debugger",
    COSPAWN_APP = "pmix.cospawn",
    DEBUG_TARGET = "pmix.dbg.tgt",
    DEBUG_DAEMONS_PER_NODE = "pmix.dbg.dpnd",
    DEBUG_DAEMONS_PER_PROC = "pmix.dbg.dpproc",
    QUERY_SPAWN_SUPPORT = "pmix.qry.spawn",
    QUERY_DEBUG_SUPPORT = "pmix.qry.debug",
    BREAKPOINT = "pmix.brkpnt",

    // Tools
    SERVER_PIDINFO = "pmix.srvr.pidinfo",
    TOOL_DO_NOT_CONNECT = "pmix.tool.nocon",
    TOOL_CONNECT_OPTIONAL = "pmix.tool.conopt",
    IOF_COMPLETE = "pmix.iof.cmp",
    IOF_PUSH_STDIN = "pmix.iof.stdin",
    FABRIC_DEVICES = "pmix.fab.devs",
    FABRIC_DEVICE = "pmix.fabdev",
    FABRIC_DEVICE_NAME = "pmix.fabdev.nm",
    FABRIC_DEVICE_PCI_DEVID = "pmix.fabdev.pcidevid",

    // Host registration
    SETUP_APP_ENVARS = "pmix.setup.env",
    SETUP_APP_ALL = "pmix.setup.all",
    SESSION_INFO_ARRAY = "pmix.ssn.arr",
    JOB_INFO_ARRAY = "pmix.job.arr",
    APP_INFO_ARRAY = "pmix.app.arr",
    NODE_INFO_ARRAY = "pmix.node.arr",
    PROC_INFO_ARRAY = "pmix.pdata",
}
