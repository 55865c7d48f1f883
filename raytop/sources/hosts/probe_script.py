"""The POSIX sh loop that runs on each machine. It arrives on standard input and writes no file.

It says HELLO and answers each request: a line that names parts. Every part runs on its own, so a
hung nvidia-smi holds up nothing else, and never twice at once, so hung ones do not pile up. A
part's answer is `@P:`, lines `@P TEXT` and `@P.`; within it, `#NAME` opens a section. When its
input ends, for whatever reason, the loop kills its whole process group.
"""

from raytop.sources.hosts import amd_smi, nvidia, nvidia_extras, ranks, rdma, rocm

HELLO = "@raytop-probe"
MACHINE, PORTS, GPUS, USERS, LINKS, HEALTH = PARTS = ("m", "p", "g", "u", "l", "h")
# These words pass through the login shell, and mean the same to sh, csh and fish.
COMMAND = ("/bin/sh", "-s", "raytop-probe")

_TEMPLATE = r"""
PATH=$PATH:/usr/bin:/bin:/usr/sbin:/sbin:/opt/rocm/bin:/opt/mellanox/iproute2/sbin
LC_ALL=C
export PATH LC_ALL
unset GREP_OPTIONS CDPATH IFS
sys=${RAYTOP_SYSFS:-/sys}/class

have() { command -v "$1" >/dev/null 2>&1; }

limit() {
    if [ -n "$can_limit" ]; then timeout --foreground -s KILL "$@"; else shift; "$@"; fi
}

# Whole lines in writes under PIPE_BUF, so that the parts never cut into each other.
send() {
    awk -v tag="@$1" '
        function put(line) {
            if ((size += length(line) + 1) > 4000) { fflush(); size = length(line) + 1 }
            print line
        }
        BEGIN { put(tag ":") }
        NR <= 5000 { put(tag " " substr($0, 1, 3000)) }
        END { put(tag ".") }'
}

describe() {
    [ -n "$1" ] || return 0
    echo "#ps"
    (LC_ALL=C.UTF-8; limit 2 ps -ww -o pid= -o user:32= -o args= -p "${1%,}")
    # No other variable leaves the machine.
    echo "#environ"
    limit 2 grep -azHE '^(%VARIABLES%)=[0-9]{1,10}$' \
        $(echo "$1" | sed 's|\([0-9]*\),|/proc/\1/environ |g') | tr '\0' '\n'
}

machine() {
    awk '
        FILENAME ~ /uptime/ { print "time", $1 }
        /^cpu / || /^(MemTotal|MemAvailable|Shmem):/ { print }
        /^cpu[0-9]/ { cpus++ }
        FILENAME ~ /dev/ && sub(/:/, " ") { print "net", $1, $2, $10 }
        END { print "cpus", cpus }
    ' /proc/uptime /proc/stat /proc/meminfo /proc/net/dev
}

# One grep reads every file, and the clock again before each port.
ports() {
    cd "$sys/infiniband" || return 0
    set --
    for p in */ports/*; do
        [ -d "$p" ] && set -- "$@" /proc/uptime %PORT_FILES%
    done
    [ $# -gt 0 ] && grep -s . -- "$@" | awk '
        function flush() { if (port != "") print port "\t" counters "\t" texts }
        /^\/proc\/uptime:/ { flush(); now = substr($1, 14); port = counters = texts = ""; next }
        {
            split($0, path, "/")
            port = path[1] "\t" path[3] "\t" now
            rest = substr($0, length(path[1]) + 1)
            name = substr(rest, 1, index(rest, ":") - 1)
            sub(/.*\//, "", name)
            value = substr(rest, index(rest, ":") + 1, 40)
            if (value ~ /^[0-9]+$/) counters = counters name " " value " "
            else texts = texts name "=" value "\t"
        }
        END { flush() }'
}

query() {
    limit 30 nvidia-smi --format=csv,noheader,nounits "$@" 2>&1
}

# Sets out, status and fields. One unknown field fails a whole query, so each is dropped in turn
# from $1. Every driver knows the fields in $2.
query_known() {
    fields=$1
    while :; do
        out=$(query "--query-gpu=$fields,name")
        status=$?
        case $out in *"not a valid field"*) ;; *) [ $status = 2 ] || break ;; esac
        [ "$fields" = "$2" ] && break
        bad=${out#*\"}
        bad=${bad%%\"*}
        case $fields in
            *,"$bad",*) fields=${fields%%,"$bad",*},${fields#*,"$bad",} ;;
            *,"$bad") fields=${fields%,*} ;;
            *) fields=$2 ;;
        esac
    done
}

nvidia() {
    query_known %FIELDS% %BASIC_FIELDS%
    printf '%s\n' "#fields" "$fields,name" "#status" $status "#nvidia"
    case $out in
        [0-9]*,* | *"$newline"[0-9]*,*) printf '%s\n' "$out" ;;
        *"Unable to determine the device handle"*)
            # An older driver fails the whole query for one lost GPU, so ask for each.
            index=0
            while [ $index -lt 32 ]; do
                one=$(query "--query-gpu=$fields,name" -i $index)
                case $one in
                    [0-9]*,*) printf '%s\n' "$one" ;;
                    *"Unable to determine"*) printf '%s\n' "gpu $index: $one" ;;
                    *) break ;;
                esac
                index=$((index + 1))
            done
            [ $index -gt 0 ] || printf '%s\n' "$out" ;;
        *) printf '%s\n' "$out"; return 1 ;;
    esac
    out=$(query --query-compute-apps=%PROCESS_FIELDS%)
    status=$?
    printf '%s\n' "#apps-status" $status "#apps" "$out"
    [ -z "$out" ] ||
        describe "$(printf '%s\n' "$out" | awk -F ', ' '$2 ~ /^[0-9]+$/ { printf "%s,", $2 }')"
    return 0
}

# JSON in lines of bounded length, each after a bar.
pieces() {
    awk '
        {
            sub(/^ +/, "")
            for (text = text $0; length(text) >= 2000; text = substr(text, 2001))
                print "|" substr(text, 1, 2000)
        }
        END { print "|" text }'
}

rocm() {
    out=$(limit 30 rocm-smi %ROCM_OPTIONS% 2>&1)
    echo "#amd"
    printf '%s\n' "$out" | pieces
    case $out in *'"card'*) ;; *) return 1 ;; esac
    out=$(limit 30 rocm-smi --showpidgpus)
    printf '%s\n' "#amd-pids" "$out"
    describe "$(printf '%s\n' "$out" | awk '/^PID [0-9]+ is/ { printf "%s,", $2 }')"
    return 0
}

# Which options exist depends on the platform. Without any, it gives all that it has.
amd_json() {
    out=$(limit 30 amd-smi "$@" --json 2>&1)
    case $out in *'"gpu"'*) ;; *) [ $# = 1 ] || out=$(limit 30 amd-smi "$1" --json 2>&1) ;; esac
    printf '%s\n' "$out" | pieces
}

amd() {
    echo "#amd-metric"
    amd_json metric %AMD_METRIC_OPTIONS%
    echo "#amd-process"
    amd_json process
    describe "$(printf '%s\n' "$out" | tr , '\n' | sed -n 's/.*"pid": *\([0-9]\{1,\}\).*/\1,/p' |
        tr -d '\n')"
}

gpus() {
    { have nvidia-smi && nvidia; } || { have rocm-smi && rocm; } || { have amd-smi && amd; }
}

# The clock, then for each GPU: its index, how many links count, and their KiB in and out.
nvlink() {
    cat /proc/uptime
    limit 5 nvidia-smi nvlink -gt d | awk '
        $1 == "GPU" { gpu = $2 + 0 }
        $1 == "Link" && $NF == "KiB" && $(NF - 1) ~ /^[0-9]+$/ {
            if ($(NF - 2) ~ /^Rx/) { links[gpu]++; rx[gpu] += $(NF - 1) }
            if ($(NF - 2) ~ /^Tx/) tx[gpu] += $(NF - 1)
        }
        END { for (gpu in links) printf "%d %d %.0f %.0f\n", gpu, links[gpu], rx[gpu], tx[gpu] }'
}

links() {
    have nvidia-smi || return 0
    before=$(nvlink)
    # Tensor activity needs Hopper or later, and two samples.
    case $(query --query-gpu=compute_cap) in
        [1-8].*) out= ;;
        *) out=$(limit 5 nvidia-smi dmon -s t --gpm-metrics %TENSOR_METRIC% -c 2) ;;
    esac
    case $out in *rxpci*) ;; *) out=$(limit 5 nvidia-smi dmon -s t -c 1) ;; esac
    echo "#dmon"
    printf '%s\n' "$out" | tr -d '#'
    case $before in
        *"$newline"*)
            case $out in *mmaact*) ;; *) sleep 1 ;; esac
            printf '%s\n' "#nvlink-before" "$before" "#nvlink-after" "$(nvlink)" ;;
    esac
}

health() {
    if have nvidia-smi; then
        query_known %HEALTH_FIELDS% uuid
        printf '%s\n' "#health" "$fields" "$out"
        case $fields in
            *remapped_rows*) ;;
            *)
                printf '%s\n' "#remaps" %REMAP_FIELDS%
                query --query-remapped-rows=%REMAP_FIELDS% ;;
        esac
        case $out in *GPU-*) return 0 ;; esac
    fi
    have amd-smi || return 0
    echo "#amd-static"
    amd_json static %AMD_STATIC_OPTIONS%
    echo "#amd-ecc"
    amd_json metric --ecc
}

users() {
    set -- "$sys"/infiniband/*/ports
    [ -d "$1" ] || return 0
    if out=$(limit 10 rdma resource show qp); then
        echo "#all"
        out=$(printf '%s\n' "$out" | awk '
            match($0, / pid [0-9]+ /) {
                key = $2 substr($0, RSTART + 4, RLENGTH - 5)
                count[key]++
                name[key] = substr($0, RSTART + RLENGTH + 5)
                sub(/ +$/, "", name[key])
            }
            END { for (key in count) print "qp", key, count[key], name[key] }')
    else
        echo "#own"
        out=$({
            grep -s . "$sys"/infiniband_verbs/uverbs*/ibdev /dev/null
            limit 10 find /proc/[0-9]*/fd -maxdepth 1 -lname '*/infiniband/uverbs*' \
                -printf '%h/%l\n'
        } | awk -F / '
            $NF ~ /^ibdev:/ { device[$(NF - 1)] = substr($NF, 7); next }
            $NF in device { print "open", device[$NF], $3 }')
    fi
    printf '%s\n' "$out"
    describe "$(printf '%s\n' "$out" | awk '$3 ~ /^[0-9]+$/ && !seen[$3]++ { printf "%s,", $3 }')"
}

idle() { [ -z "$1" ] || ! kill -0 "$1"; }

finish() { kill -s KILL -- -$$ || kill -s KILL $m $p $g $u $l $h; }

serve() {
    while read -r request; do
        jobs >/dev/null # collects the parts that have ended
        for part in $request; do
            case $part in
                m) idle "$m" && { (machine | send m) >&3 & m=$!; } ;;
                p) idle "$p" && { (ports | send p) >&3 & p=$!; } ;;
                g) idle "$g" && { (gpus | send g) >&3 & g=$!; } ;;
                u) idle "$u" && { (users | send u) >&3 & u=$!; } ;;
                l) idle "$l" && { (links | send l) >&3 & l=$!; } ;;
                h) idle "$h" && { (health | send h) >&3 & h=$!; } ;;
            esac
        done
    done
    finish
}

main() {
    for tool in awk grep; do
        have $tool || { echo "the probe needs $tool, which is not on the PATH" >&2; exit 1; }
    done
    m= p= g= u= l= h= can_limit= newline='
'
    timeout --foreground 9 true 2>/dev/null && can_limit=1
    cd / # holds no mount busy
    printf '\n%s\n' "%HELLO% ${SLURMD_NODENAME:-}"
    exec 3>&1 2>/dev/null
    # Nothing is written to this pipe: the second half is there to outlive the first.
    serve | { read -r never; finish; }
}

main; exit
"""


def script() -> bytes:
    text = _TEMPLATE
    for name, value in (
        ("PORT_FILES", " ".join(f'"$p"/{path}' for path in rdma.port_files())),
        ("FIELDS", nvidia.FIELDS),
        ("BASIC_FIELDS", nvidia.BASIC_FIELDS),
        ("PROCESS_FIELDS", nvidia.PROCESS_FIELDS),
        ("ROCM_OPTIONS", rocm.OPTIONS),
        ("HEALTH_FIELDS", nvidia_extras.HEALTH_FIELDS),
        ("REMAP_FIELDS", nvidia_extras.REMAP_FIELDS),
        ("TENSOR_METRIC", nvidia_extras.TENSOR_METRIC),
        ("AMD_METRIC_OPTIONS", amd_smi.METRIC_OPTIONS),
        ("AMD_STATIC_OPTIONS", amd_smi.STATIC_OPTIONS),
        ("VARIABLES", "|".join(ranks.VARIABLES)),
        ("HELLO", HELLO),
    ):
        text = text.replace(f"%{name}%", value)
    return text.encode()
