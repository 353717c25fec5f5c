#!/usr/bin/env bash
# Runs the manual's Slurm recipe through a signal and a requeue, on a cluster of its own. Takes the path of gpt.
# `./run test-slurm` starts it in new network, mount and process namespaces, so nothing of it outlives it.
set -euo pipefail
(($$ == 1)) || { echo "start this with ./run test-slurm" >&2 && exit 2; }
here=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
trap 'status=$?; ((status == 0)) || tail -n 30 "$scratch"/*.log "$scratch"/*.out; rm -rf "$scratch"' EXIT
cd "$scratch"
chmod 755 .

await() {
  local tries
  for ((tries = 0; tries < 1200; tries++)); do
    "$@" 2>/dev/null && return
    sleep 0.1
  done
  echo "timed out: $*" >&2
  return 1
}
check() { "$@" || { echo "failed: $*" >&2 && return 1; }; }
nodes_are_idle() { [[ $(sinfo --noheader --states=idle --format=%D) == 2 ]]; }
job_has() { scontrol show job "$job" | grep -qE "$1"; }

ip link set lo up
ip address add 127.0.0.2/8 dev lo # With only the first, Slurm's getaddrinfo fails.
echo "127.0.0.1 localhost a b $(hostname -s)" >hosts
mount --bind hosts /etc/hosts
mkdir munge state spool-a spool-b
sed "s|@DIR@|$scratch|g; s|@HOST@|$(hostname -s)|g" "$here/slurm.conf" >slurm.conf
export SLURM_CONF=$scratch/slurm.conf
mungekey --create --keyfile munge/key
munged --foreground --force --key-file munge/key --socket "$scratch/munge/socket" --pid-file munge/pid \
  --seed-file munge/seed >munge.log 2>&1 &
await test -S munge/socket
slurmctld -D >controller.log 2>&1 &
for node in a b; do slurmd -D -N $node >$node.log 2>&1 & done
await nodes_are_idle

cat >gpt <<END
#!/bin/sh
exec "$1" --device cpu --full-determinism --steps 1200 --batch 8 --micro-batch 2 --context 8 --width 8 --layers 1 \\
  --heads 1 --sample-length 0 --export "\${EXPORT:-requeued}" "\$@"
END
chmod +x gpt
# shellcheck disable=SC2016
sed -n '/^#!\/bin\/sh/,/^```/p' "$here/../../docs/clusters.md" |
  sed "/^\`\`\`/d; s/ --gpus-per-node=8//; s|/shared|$scratch|" >recipe
job=$(sbatch --parsable --ntasks-per-node=2 --cpus-per-task=1 recipe)
await grep -q '^step 1/' "slurm-$job.out"
scancel --signal=USR1 "$job"
await job_has 'Restarts=1'
await job_has 'JobState=(COMPLETED|FAILED)'
check job_has 'JobState=COMPLETED'
check grep '^interrupted after step' "slurm-$job.out"
check grep '^resumed after step' "slurm-$job.out"
EXPORT=unbroken ./gpt >unbroken.out
check cmp requeued unbroken

# A job that a step submits inherits that step's variables, and is still one process.
srun --nodes=2 --ntasks=4 sh -c \
  "[ \$SLURM_PROCID != 0 ] || sbatch --nodes=1 --ntasks=1 --output=nested.out --wrap './gpt --stop-after 2'"
await grep -q '^stopped after step 2' nested.out
echo "4 ranks on 2 nodes were signalled and requeued, and ended with the bytes of one process"
