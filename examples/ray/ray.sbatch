#!/bin/bash
#SBATCH --job-name=ray
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#
# One file, because sbatch keeps only the script. It copies itself to the job's private folder,
# ~/.ray/slurm/JOBID, and the nodes run the copy with `--call FUNCTION`. They answer through
# files in that folder: NODE.log, NODE.exit, joined, session and ready.
set -euo pipefail

usage() {
    cat <<'END'
Starts Ray in a Slurm allocation: a head on the first node and a worker on each of the rest.

  sbatch -N 2 --gpus-per-node=8 ray.sbatch [OPTIONS] [-- OPTIONS FOR ray start]
  salloc -N 2 --gpus-per-node=8 --exclusive bash ray.sbatch [OPTIONS]

  --image IMAGE          a tarball from `docker save`, a .sif or .sqsh file, or a registry
                         reference (default: no container; Ray comes from this environment)
  --runtime NAME         docker, apptainer, singularity or pyxis (default: the first found)
  --mount FOLDER         share it with the containers, as your home and this folder are
  --interface NAME       the network interface for Ray (default: that of the node's name)
  --dashboard-host HOST  0.0.0.0 (default), or 127.0.0.1 to keep it inside the head
  --timeout SECONDS      how long the nodes have to register (default 600)
  --stop [JOBID]         remove the Docker containers that this script left running
END
}

die() {
    echo "ray.sbatch: $*" >&2
    exit 1
}

wrong_call() {
    echo "ray.sbatch: $*" >&2
    usage >&2
    exit 2
}

# ---- On each node

# Prints: survey NODE ADDRESS ENGINES GCS_PORT DASHBOARD_PORT CLIENT_PORT
survey() {
    local address engines=-
    if [[ $interface ]]; then
        address=$(ip -4 -o address show dev "$interface" | awk '{print $4}')
    else
        address=$(getent ahostsv4 "$SLURMD_NODENAME" "$HOSTNAME" | awk '{print $1}') || true
        address+=$'\n'$(hostname -I | tr ' ' '\n') || true
    fi
    # Many systems point a machine's own name at one of these two.
    address=$(awk -F/ '/\./ && $1 != "127.0.0.1" && $1 != "127.0.1.1" {print $1; exit}' <<<"$address")
    [[ $address ]] || die "$SLURMD_NODENAME has no IPv4 address${interface:+ on $interface}"
    if [[ $image ]]; then
        if timeout 30 docker info &>/dev/null; then engines+=docker-; fi
        if command -v apptainer >/dev/null; then engines+=apptainer-; fi
        if command -v singularity >/dev/null; then engines+=singularity-; fi
    fi
    echo "survey $SLURMD_NODENAME $address $engines" \
        "$(free_port 6379) $(free_port 8265) $(free_port 10001)"
}

free_port() {
    local port=$1
    while grep -qs "$(printf ':%04X [0:]* 0A ' "$port")" /proc/net/tcp /proc/net/tcp6; do
        port=$((port + 1))
    done
    echo "$port"
}

start_node() {
    exec >>"$state/$SLURMD_NODENAME.log" 2>&1
    trap 'echo $? >"$state/$SLURMD_NODENAME.exit"' EXIT
    if [[ $runtime == docker ]]; then
        start_container
        trap - EXIT
    else
        trap : TERM USR1 # run_ray gets these too, and needs a moment to clean up
        inside bash "$state/ray.sbatch" --call run_ray
    fi
}

start_container() {
    local name=$image variable device folder
    local options=(--detach --init --name "$container-$SLURMD_NODENAME" --network host --ipc host
        --ulimit memlock=-1 --ulimit stack=67108864 --user "$(id -u):$(id -g)" --workdir "$workdir")
    if [[ -f $image ]]; then
        name=$(docker load --quiet --input "$image" | sed -n 's/^Loaded image[^:]*: //p' | tail -n 1)
        [[ $name ]] || die "docker found no image in $image"
    fi
    # Docker's daemon is outside Slurm's limits, so name the job's GPUs where Slurm tells them.
    if [[ ${SLURM_STEP_GPUS:-} && ! -e /dev/kfd ]]; then
        options+=(--gpus "\"device=$SLURM_STEP_GPUS\"")
    elif nvidia-smi -L &>/dev/null; then
        options+=(--gpus all)
    fi
    for device in /dev/infiniband /dev/gdrdrv /dev/kfd /dev/dri; do
        if [[ -e $device ]]; then options+=(--device "$device"); fi
    done
    for folder in "${mounts[@]}"; do options+=(--volume "$folder:$folder"); done
    for variable in $(id -G); do options+=(--group-add "$variable"); done
    # By name alone, which keeps the values off the command line.
    for variable in $(compgen -e | grep -E '^(HOME|USER|SLURMD_NODENAME|SLURM_[CG]PUS_ON_NODE)$|^(RAY|NCCL|GLOO|FI|UCX|HF|WANDB)_'); do
        options+=(--env "$variable")
    done
    docker run "${options[@]}" --entrypoint bash "$name" "$state/ray.sbatch" --call run_ray
}

remove_container() {
    local id
    id=$(docker ps --all --quiet --filter "name=^$container-$SLURMD_NODENAME\$")
    [[ ! $id ]] || docker rm --force "$id" >/dev/null
}

inside() {
    local folder binds=()
    case $runtime in
    docker) docker exec --interactive --workdir "$PWD" "$container-$SLURMD_NODENAME" "$@" ;;
    apptainer | singularity)
        for folder in "${mounts[@]}"; do binds+=(--bind "$folder"); done
        if [[ -e /dev/kfd ]]; then binds+=(--rocm); else binds+=(--nv); fi
        "$runtime" exec "${binds[@]}" "$image" "$@"
        ;;
    *) "$@" ;; # under pyxis, srun has put us inside already
    esac
}

with_env() {
    # shellcheck source=/dev/null
    source "$state/env"
    exec "$@"
}

run_ray() {
    local node=$SLURMD_NODENAME version role status=0
    exec >>"$state/$node.log" 2>&1
    scratch='' counter='' ray=''
    trap leave_node EXIT
    trap 'exit 143' TERM USR1
    command -v ray >/dev/null || die "there is no ray on $node: activate its environment, or use --image"
    version=$(ray --version | awk '{version = $NF} END {print version}')
    printf '%s\n' 2.52 "$version" | sort -VC || die "Ray $version has no token authentication: use 2.52 or newer"
    unset RAY_AUTH_TOKEN RAY_ADDRESS
    export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=$state/token
    # Slurm sets ROCR_VISIBLE_DEVICES on any GPU node. Ray refuses it and wants AMD's GPUs in HIP's.
    if [[ -e /dev/kfd && ${ROCR_VISIBLE_DEVICES:-} ]]; then
        export HIP_VISIBLE_DEVICES=$ROCR_VISIBLE_DEVICES
    fi
    unset ROCR_VISIBLE_DEVICES
    scratch=$(mktemp -d "${RAY_TMPDIR:-/tmp}/ray-XXXXXX")
    if [[ $node == "$head" ]]; then
        role=(--head "--port=$gcs_port" "--ray-client-server-port=$client_port"
            "--dashboard-host=$dashboard_host" "--dashboard-port=$dashboard_port")
        count_nodes &
        counter=$!
    else
        role=("--address=$head_address:$gcs_port")
        # An open port is not enough: a worker gives up if the head is slow to register itself.
        echo "waiting for Ray on $head"
        until there_is joined && grep -qxF "$head" "$state/joined"; do sleep 1; done
    fi
    set -m # Ray gets a process group of its own, by which leave_node finds its processes
    # Port 0 is any free port, so that the node can be shared with another Ray.
    ray start --block "${role[@]}" "--node-name=$node" "--node-ip-address=${addresses[$node]}" \
        "--temp-dir=$scratch" --disable-usage-stats --log-color=false \
        --dashboard-agent-listen-port=0 --min-worker-port=0 --max-worker-port=0 \
        ${SLURM_CPUS_ON_NODE:+"--num-cpus=$SLURM_CPUS_ON_NODE"} \
        ${SLURM_GPUS_ON_NODE:+"--num-gpus=$SLURM_GPUS_ON_NODE"} ${ray_options[@]+"${ray_options[@]}"} &
    ray=$!
    set +m
    wait "$ray" || status=$?
    tail -n 10 "$scratch"/session_latest/logs/{raylet,gcs_server,dashboard}.err 2>/dev/null || true
    exit "$status"
}

leave_node() {
    local status=$?
    trap '' TERM USR1
    set +e
    kill -- ${counter:+"$counter"} ${ray:+"-$ray"} 2>/dev/null
    for _ in {1..25}; do kill -0 -- "-$ray" 2>/dev/null && sleep 0.2; done
    kill -KILL -- "-$ray" 2>/dev/null && sleep 0.2
    rm -rf "$scratch"
    echo "$status" >"$state/$SLURMD_NODENAME.exit"
}

# Keeps `joined` up to date, then writes the GPUs (the fewest on a node, and all) to `ready`.
count_nodes() {
    exec python3 - "$state" "http://$dashboard_address:$dashboard_port" "${#nodes[@]}" <<'END'
import json, pathlib, sys, time, urllib.request

state, url, wanted = pathlib.Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
opener.addheaders = [("Authorization", "Bearer " + (state / "token").read_text().strip())]

def write(name, text):
    (state / "partial").write_text(text)
    (state / "partial").replace(state / name)

alive = []
while len(alive) < wanted:
    time.sleep(1)
    try:
        with opener.open(url + "/api/v0/nodes?limit=10000", timeout=30) as reply:
            nodes = json.load(reply)["data"]["result"]["result"]
        with opener.open(url + "/api/version", timeout=30) as reply:
            write("session", json.load(reply)["session_name"])  # raytop knows the job's Ray by it
    except (OSError, ValueError, KeyError):
        continue
    alive = [node for node in nodes if node["state"] == "ALIVE"]
    write("joined", "".join(node["node_name"] + "\n" for node in alive))
gpus = [node["resources_total"].get("GPU", 0) for node in alive]
write("ready", "%d %d\n" % (min(gpus), sum(gpus)))
END
}

# ---- Where the script was started

# on_nodes [SRUN OPTIONS] -- FUNCTION [ARGUMENTS]: the words of one step with a task on each node.
on_nodes() {
    step=(srun "--jobid=$job" --overlap --ntasks-per-node=1 --mpi=none --export=ALL)
    while [[ $1 != -- ]]; do
        step+=("$1")
        shift
    done
    step+=(bash "$state/ray.sbatch" --call "${@:2}")
}

# These would shape the next srun, which is meant for other nodes or another job.
forget_allocation() {
    local variable
    for variable in $(compgen -e SLURM_); do
        [[ $variable == SLURM_CONF* ]] || unset "$variable"
    done
}

run_on_head() {
    forget_allocation
    on_nodes "${on_head[@]}" ${pyxis[@]+"${pyxis[@]}"} -- \
        inside bash "$state/ray.sbatch" --call with_env "$@"
    exec "${step[@]}"
}

save() {
    declare -p "$@" >>"$state/settings"
}

survey_nodes() {
    local answers word node address found ports
    on_nodes "${everywhere[@]}" -- survey
    answers=$("${step[@]}" </dev/null) || die "could not look at the nodes. Each must see $state"
    while read -r word node address found ports; do
        [[ $word == survey ]] || continue
        addresses[$node]=$address
        if [[ $node == "$head" ]]; then
            read -r gcs_port dashboard_port client_port <<<"$ports"
            head_address=$address engines=$found
        fi
    done <<<"$answers"
    dashboard_address=${dashboard_host/0.0.0.0/$head_address}
    save addresses head_address dashboard_address gcs_port dashboard_port client_port
}

choose_runtime() {
    local choices=(docker apptainer singularity pyxis) choice
    [[ $image != *.sif ]] || choices=(apptainer singularity)
    [[ $image != *.sqsh ]] || choices=(pyxis)
    [[ ! -f $image || $image == *.sif || $image == *.sqsh ]] || choices=(docker apptainer singularity)
    if [[ $runtime ]]; then
        [[ " ${choices[*]} " == *" $runtime "* ]] || die "$runtime cannot run $image; ${choices[*]} can"
        choices=("$runtime")
    fi
    [[ $(srun --help) != *--container-image* ]] || engines+=pyxis-
    for choice in "${choices[@]}"; do
        if [[ $engines == *-$choice-* ]]; then
            runtime=$choice
            return
        fi
    done
    die "found nothing on $head that you may run $image with (looked for: ${choices[*]})"
}

prepare_image() {
    local origin=docker://$image pairs
    if [[ $runtime == pyxis ]]; then
        # enroot marks the end of a registry's name with # and not with /.
        [[ -f $image || ! $image =~ ^([^/#]*[.:][^/#]*|localhost)/(.*) ]] ||
            image="${BASH_REMATCH[1]}#${BASH_REMATCH[2]}"
        pairs=$(printf '%s\n' "${mounts[@]}" | sed 's/.*/&:&/' | paste -sd,)
        pyxis=("--container-image=$image" "--container-mounts=$pairs" "--container-workdir=$workdir")
    elif [[ $runtime != docker && $image != *.sif ]]; then
        # Once, here; otherwise every node would convert the image for itself.
        [[ ! -f $image ]] || origin=docker-archive:$image
        image=$state/image.sif
        (forget_allocation && srun "--jobid=$job" --overlap "${on_head[@]}" \
            "$runtime" build "$image" "$origin" </dev/null) || die "$runtime could not build $origin"
    fi
}

# Listing the folder makes NFS look again, where a test for one file would trust its cache.
there_is() {
    [[ $(find "$state" -maxdepth 1 -name "$1" -print -quit) ]]
}

fail_with_logs() {
    local reason=$1 node
    shift
    for node in "${@:1:5}"; do
        echo "---- the end of $state/$node.log"
        tail -n 40 "$state/$node.log" || true
    done >&2
    keep_logs=1
    die "$reason: $*"
}

await_nodes() {
    local deadline=$((SECONDS + timeout)) node missing=() ended=() gone=''
    until there_is ready; do
        for node in "${nodes[@]}"; do
            [[ ! -e $state/$node.exit ]] || ended+=("$node")
        done
        [[ ! ${ended[*]:-} ]] || fail_with_logs "Ray did not start on" "${ended[@]}"
        if [[ $gone ]] || ((SECONDS >= deadline)); then
            for node in "${nodes[@]}"; do
                grep -qsxF "$node" "$state/joined" || missing+=("$node")
            done
            [[ ! ${missing[*]:-} ]] || fail_with_logs "${gone:-after $timeout s}, not registered" "${missing[@]}"
        fi
        [[ ! $srun_pid ]] || kill -0 "$srun_pid" 2>/dev/null || gone="srun has ended"
        sleep 1
    done
}

announce() {
    local url=http://$dashboard_address:$dashboard_port token fewest gpus
    read -r fewest gpus <"$state/ready"
    token=$(printf %q "$state/token")
    {
        echo "unset RAY_AUTH_TOKEN"
        echo "export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=$token"
        echo "export RAY_ADDRESS=$head_address:$gcs_port RAY_API_SERVER_ADDRESS=$url"
        echo "export CLUSTER_NODES=${#nodes[@]} CLUSTER_GPUS_PER_NODE=$fewest"
    } >"$state/env"
    printf '#!/bin/bash\nexec bash %q --call run_on_head "$@"\n' "$state/ray.sbatch" >"$state/run"
    chmod u+x "$state/run"
    echo "$head $dashboard_address $dashboard_port $runtime" >"$state/partial"
    mv "$state/partial" "$state/dashboard" # raytop reads this

    echo "Ray is up on ${#nodes[@]} nodes with $gpus GPUs; the head is $head."
    echo "Watch it:"
    echo "  raytop --slurm $job"
    echo "Submit from the head:"
    echo "  $(printf %q "$state/run") ray job submit -- python3 train.py"
    if [[ $dashboard_host == 0.0.0.0 ]]; then
        echo "Submit from any machine that has Ray:"
        echo "  source $(printf %q "$state/env") && ray job submit --address $url -- python3 train.py"
    fi
    if [[ $runtime == docker ]]; then
        echo "The containers outlive job $job. Once it has ended, watch them with:"
        if [[ $dashboard_host == 0.0.0.0 ]]; then
            echo "  raytop --master $url --token-file $token"
        else
            echo "  raytop --via $head --master $url --token-file $token"
        fi
        echo "Remove them with:"
        echo "  bash $(printf %q "$state/ray.sbatch") --stop $job"
    fi
}

clean_up() {
    trap '' TERM INT HUP
    if [[ $srun_pid ]]; then
        # srun hands USR1 to its tasks; on TERM it would kill them before they had cleaned up.
        kill -USR1 "$srun_pid" 2>/dev/null || true
        for _ in {1..40}; do kill -0 "$srun_pid" 2>/dev/null && sleep 0.5; done
        kill "$srun_pid" 2>/dev/null || true
    elif [[ $containers_started ]]; then
        on_nodes "${everywhere[@]}" -- remove_container
        if ! "${step[@]}" </dev/null; then
            echo "ray.sbatch: containers may be left; run: bash $state/ray.sbatch --stop $job" >&2
            return
        fi
    fi
    if [[ $keep_logs ]]; then
        find "$state" -mindepth 1 ! -name '*.log' -delete
    else
        rm -rf "$state"
    fi
}

launch() {
    job=$SLURM_JOB_ID state=$jobs_folder/$SLURM_JOB_ID workdir=$PWD
    local names
    names=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
    mapfile -t nodes <<<"$names"
    head=${nodes[0]} everywhere=("--nodes=${#nodes[@]}" "--ntasks=${#nodes[@]}")
    # Without GPUs, since Slurm refuses a step on one node the job's --gpus=TOTAL.
    on_head=(--nodes=1 --ntasks=1 "--nodelist=$head" --gres=none)
    mapfile -t mounts < <(printf '%s\n' "$HOME" "$PWD" ${mounts[@]+"${mounts[@]}"} | awk '!seen[$0]++')
    container=ray-$UID-$job srun_pid='' containers_started='' keep_logs=''
    [[ ! -e $state/settings || ${SLURM_RESTART_COUNT:-} ]] ||
        die "this job has started Ray already. If that Ray is gone, remove $state"

    rm -rf "$state"
    mkdir -p "$jobs_folder"
    mkdir -m 700 "$state"
    trap clean_up EXIT
    trap 'exit 143' TERM INT HUP
    (umask 077 && od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$state/token")
    cat "$0" >"$state/ray.sbatch"
    save job nodes head everywhere on_head container workdir mounts image interface dashboard_host ray_options
    survey_nodes
    if [[ $image ]]; then
        choose_runtime
        prepare_image
    fi
    runtime=${runtime:-none} partition=${SLURM_JOB_PARTITION:-}
    save runtime image pyxis partition

    echo "Starting Ray on $SLURM_JOB_NODELIST. Each node's log is in $state."
    unset RAY_AUTH_TOKEN
    on_nodes "${everywhere[@]}" --job-name=ray --cpu-bind=none --no-kill --kill-on-bad-exit=0 --wait=0 \
        ${pyxis[@]+"${pyxis[@]}"} -- start_node
    if [[ $runtime == docker ]]; then
        containers_started=1
        "${step[@]}" </dev/null || timeout=0
    else
        "${step[@]}" </dev/null &
        srun_pid=$!
    fi
    await_nodes
    announce
    if [[ $runtime == docker ]]; then
        trap - EXIT
        return
    fi
    while kill -0 "$srun_pid" 2>/dev/null && ! there_is "$head.exit"; do sleep 2; done
    fail_with_logs "Ray has ended on the head" "$head"
}

# The allocation that started the containers has usually ended, so this may need a new one.
remove_containers() {
    local ours
    ours=$(scontrol show hostnames "${SLURM_JOB_NODELIST:-}" 2>/dev/null) || true
    local where=("${everywhere[@]}" "--nodelist=$(IFS=, && echo "${nodes[*]}")" --ntasks-per-node=1)
    if [[ ${SLURM_JOB_ID:-} ]] && ! printf '%s\n' "${nodes[@]}" | grep -vxF "$ours" >/dev/null; then
        where+=("--jobid=$SLURM_JOB_ID" --overlap)
    elif [[ $(squeue --noheader "--jobs=$job" --format=%T 2>/dev/null) == RUNNING ]]; then
        where+=("--jobid=$job" --overlap)
    else
        where+=(--time=5 --job-name=ray-stop ${partition:+"--partition=$partition"})
    fi
    forget_allocation
    srun "${where[@]}" bash "$state/ray.sbatch" --call remove_container </dev/null ||
        die "could not remove the containers of job $job"
    rm -rf "$state"
    echo "Removed the containers of job $job from ${nodes[*]}."
}

stop() {
    local wanted=$1 left
    left=$(grep -ls '^declare -- runtime="docker"' "$jobs_folder"/*/settings | awk -F/ '{print $(NF-1)}') || true
    if [[ ! $wanted ]]; then
        wanted=$(grep -xF "${SLURM_JOB_ID:-none}" <<<"$left") || wanted=$left
        [[ $wanted != *$'\n'* ]] || die "which job's containers? Use --stop JOBID, one of: ${left//$'\n'/ }"
    fi
    if [[ ! $wanted ]] || ! grep -qxF -- "$wanted" <<<"$left"; then
        die "no Docker containers are on record${wanted:+ for job $wanted}. scancel ends any other Ray"
    fi
    exec bash "$jobs_folder/$wanted/ray.sbatch" --call remove_containers
}

image='' runtime='' interface='' dashboard_host=0.0.0.0 timeout=600
mounts=() ray_options=() pyxis=()
declare -A addresses=()
jobs_folder=$HOME/.ray/slurm

if [[ ${1:-} == --call ]]; then
    state=$(dirname "$0")
    # shellcheck source=/dev/null
    source "$state/settings"
    "${@:2}"
    exit
fi

while (($#)); do
    [[ $1 != --?*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
    case $1 in
    -h | --help) usage && exit ;;
    --stop) stop "${2:-}" ;;
    --) ray_options=("${@:2}") && break ;;
    --image | --runtime | --mount | --interface | --dashboard-host | --timeout)
        [[ ${2:-} && $2 != -* ]] || wrong_call "$1 needs a value"
        ;;&
    --image) image=${2#docker://} ;;
    --runtime) runtime=$2 ;;
    --mount) if [[ -d $2 ]]; then mounts+=("$(realpath -s "$2")"); else wrong_call "no such folder: $2"; fi ;;
    --interface) interface=$2 ;;
    --dashboard-host) dashboard_host=$2 ;;
    --timeout) timeout=$2 ;;
    *) wrong_call "unknown option: $1" ;;
    esac
    shift 2
done
[[ $runtime =~ ^(docker|apptainer|singularity|pyxis)?$ ]] || wrong_call "unknown runtime: $runtime"
[[ $image || ! $runtime ]] || wrong_call "--runtime needs --image"
[[ $timeout =~ ^[1-9][0-9]*$ ]] || wrong_call "--timeout takes whole seconds, not $timeout"
[[ $dashboard_host =~ ^(0\.0\.0\.0|127\.0\.0\.1)$ ]] || wrong_call "--dashboard-host takes 0.0.0.0 or 127.0.0.1"
if [[ -f $image ]]; then
    image=$(realpath -s "$image")
elif [[ $image =~ ^[./~]|\.(tar|tar\.[a-z0-9]+|tgz|sif|sqsh)$ ]]; then
    wrong_call "no such image file: $image"
fi
[[ ${SLURM_JOB_ID:-} && ${SLURM_JOB_NODELIST:-} ]] || wrong_call "this is not a Slurm allocation"
launch
