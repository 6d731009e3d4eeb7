#!/bin/bash
# Runs $SANDBOX/script with the functions below, and lists its leaked processes and files in $SANDBOX/leaks.
# shellcheck disable=SC2317 # The script and `wait_until` call the functions.

# Repeats a command until it succeeds. Fails after 30 seconds.
wait_until() {
    local deadline=$((SECONDS + 30))
    until "$@"; do
        ((SECONDS < deadline)) || { echo "timed out waiting for: $*" >&2; return 1; }
        sleep 0.02
    done
}

# Succeeds if all the given files exist.
files_exist() { for file; do [[ -e $file ]] || return; done; }

# Succeeds if the process $1 is stopped.
is_stopped() { [[ $(ps -o state= -p "$1") == T ]]; }

# These take the pid of a node daemon, which is the parent of the node's ranks.
get_agent_pid() { pgrep --parent "$1" --full ' agent$'; }
get_supervisor_pid() { ps -o ppid= -p "$1" | tr -d ' '; }

list_processes() { ps -e -o pid=,state= | awk '$2 != "Z" { print $1 }'; }

# Lists leaked processes and files. A cluster has its own PID namespace, so every visible process counts.
list_leaks() {
    local pid host
    # The pipeline lists its own processes too, but they have exited by the time of the /proc check.
    for pid in $(list_processes | grep -vxF "$initial_pids"); do
        [[ $pid != "$BASHPID" && -e /proc/$pid ]] || continue
        if [[ -v CLUSTER_HOSTS ]] || grep -qsxzF "SANDBOX=$SANDBOX" "/proc/$pid/environ"; then
            ps -o pid=,args= -p "$pid"
        fi
    done
    find "$SANDBOX/tmp" -mindepth 1 -maxdepth 1
    for host in ${CLUSTER_HOSTS:-}; do
        "$CLUSTER_SSH" "$host" "find $TMPDIR /dev/shm -mindepth 1 -maxdepth 1"
    done
}
has_no_leaks() { list_leaks >"$SANDBOX/leaks.partial" && [[ ! -s $SANDBOX/leaks.partial ]]; }

[[ -v CLUSTER_SSH ]] && export WIREUP_LAUNCH_AGENT=$CLUSTER_SSH
initial_pids=$(list_processes)
export -f wait_until files_exist is_stopped get_agent_pid get_supervisor_pid
bash "$SANDBOX/script"
status=$?
wait_until has_no_leaks 2>/dev/null
mv "$SANDBOX/leaks.partial" "$SANDBOX/leaks"
exit $status
