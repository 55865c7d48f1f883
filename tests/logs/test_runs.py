"""Invented logs in the shapes of many programs: their last step, and how their runs ended."""

# ruff: noqa: E501

import pytest

from raytop.logs.cause import cause_in, failure_in
from raytop.logs.progress import facts_of, follow, progress_of, progress_of_all
from tests.logs.samples import (
    DURING,
    GLOO,
    NODE_DEAD,
    OOM,
    START,
    TIME_LIMIT,
    chatter,
    child_failed,
    rank,
    steps,
    task_error,
    trace,
    under,
    worker,
)
from tests.logs.test_progress import bar, read, verl

CRASH = trace("KeyError: 'y'")
CRASH_AT_EXIT = trace("KeyError: 'y'", "runpy.py:_run_module_as_main")
LAUNCH = "*****\nSetting OMP_NUM_THREADS environment variable to 1\n*****\n"
USAGE = "usage: a.py [-h] --out OUT\na.py: error: the following arguments are required: --out\n"
AGENT = trace("socket.gaierror: Name not known", "ray/dashboard/agent.py:<module>")
GPU_REPORT = "The state of the GPUs\n| NVIDIA-SMI 550.54 |\n| No running processes found |\n"
WANDB_SUCCESS = "wandb: Waiting for W&B process to finish... (success).\nwandb: Synced 6 files\n"
CANCELLED = TIME_LIMIT.replace(" DUE TO TIME LIMIT", "")


def each(form, first, last):
    return "".join(form.format(n=n) + "\n" for n in range(first, last + 1))


def bars(title, last, total, extra=""):
    return "".join(bar(title, n, total, 1, extra) for n in range(last + 1)) + "\n"


# name: the log, its step, its total, and its ending
LOGS = {
    "srun overtakes a program's refusal": ("usage: a.py [-h]\nsrun: error: n1: task 0: Exited with exit code 2\na.py: error: unrecognized arguments: -b\n", None, None, "failed"),
    "srun refuses an option": ("srun: unrecognized option '--cpu'\nTry \"srun --help\"\nJob done\n", None, None, "failed"),
    "done after a command that was not found": ("a.sh: line 2: pyhton: command not found\nJob done\n", None, None, None),
    "done long after a module was not found": ("a.sh: line 2: module: command not found\n" + chatter(9) + "Job done\n", None, None, "finished"),
    "Optuna resumes": (steps(0, 5) + "Number of finished trials:  20\n", 4, None, None),
    "a loader warns again as it evaluates": (bar("", 0, 9, 1) + "a.py:7: UserWarning: no accelerator is found\n  super().__init__(loader)\n" + bars("", 9, 9) + "{'train_runtime': 9, 'train_loss': 0.5}\na.py:7: UserWarning: no accelerator is found\n  super().__init__(loader)\n***** eval metrics *****\n", 9, 9, "finished"),
    "a loop may go on after such an error": (steps(0, 5) + "Error during training: bad shape\n", 4, None, None),
    "wandb resumes for each round": ("".join(f"wandb: Resuming run a\nRound {n}: loss 0.5\nwandb: Synced 5 files\n" for n in range(1, 8)) + CANCELLED, 7, None, "cancelled"),
    "a few lines after its total": (each("step {n}/9 loss 0.5", 1, 9) + chatter(90), 9, 9, "finished"),
    "another stage after its total": (each("step {n}/9 loss 0.5", 1, 9) + chatter(300), 9, 9, None),
    "a script's echo, with steps due": (each("step {n}/90 loss 0.5", 1, 7) + "Job ended at Fri Jan  2 10:00:00\n", 7, 90, None),
    "a script's echo, with none known to be due": (steps(0, 5) + "Job ended at Fri Jan  2 10:00:00\n", 4, None, "finished"),
    "a job in the background fails": (steps(0, 5) + "[1]+  Exit 1      nohup python a.py\n", 4, None, "failed"),
    "a script gives a bad exit code": (steps(0, 5) + "[ERROR] Training script failed (exit code: 1)\n", 4, None, "failed"),
    "a script only says that it failed": (steps(0, 5) + "❌ Training failed!\n", 4, None, "failed"),
    "rl_games ends": (each("fps step: 9 fps total: 8 epoch: {n} frames: 90", 1, 7) + "MAX EPOCHS NUM!\n", 7, None, "finished"),
    "torchrun names SIGTERM by its number": (steps(0, 5) + "W0102 api.py:9] Received 15 death signal, shutting down workers\n", 4, None, "cancelled"),
    "torchrun names SIGHUP by its number": (steps(0, 5) + "W0102 api.py:9] Received 1 death signal, shutting down workers\n", 4, None, "interrupted"),
    "Fortran's handler of SIGTERM": (steps(0, 5) + "forrtl: error (78): process killed (SIGTERM)\n", 4, None, "cancelled"),
    "workers die after their driver's SIGTERM": (steps(0, 5) + "*** SIGTERM received at time=1 on cpu 3 ***\n(raylet) A worker died or was killed while executing a task\n", 4, None, "cancelled"),
    "salloc's time is up": (steps(0, 5) + "salloc: Job 7 has exceeded its time limit and its allocation has been revoked.\n", 4, None, "time_limit"),
    "submitit's time is up": (steps(0, 5) + "Caught signal SIGUSR2 on a: this job is timed-out.\n" + trace("UncompletedJobError: Job not requeued because: timed-out and not checkpointable."), 4, None, "time_limit"),
    "submitit is preempted": (steps(0, 5) + "Caught signal SIGUSR2 on a: this job is preempted.\n", 4, None, "preempted"),
    "LightGBM repeats its best round": (each("[{n}] valid_0's l2: 0.5", 1, 9) + "Early stopping, best iteration is:\n[4] valid_0's l2: 0.4\n", 9, None, None),
    "Optuna's summary": (steps(0, 5) + "Number of finished trials:  20\nBest trial:\n", 4, None, "finished"),
    "the steps of each epoch": (each("[GPU0] Epoch {n} | Batchsize: 32 | Steps: 64", 0, 7), 7, None, None),
    "episodes are played after the training": (each("training_iteration: {n}", 1, 40) + each("Episode {n}: reward 1.0", 0, 9), 40, None, None),
    "a test's bar follows the epochs": (each("epoch {n} score 0.5", 1, 9) + bars("acc=0.35", 20, 90), 9, None, None),
    "DeepSpeed counts a worker's updates": (bars("Episode [1/20]", 11, 13) + worker(9, each("epoch=0/micro_step={n}00/global_step={n}00, loss=1.0", 1, 6)), 11, 260, None),
    "OpenRLHF's second episode": (bars("Episode [1/3]", 10, 10) + bars("Episode [2/3]", 4, 10), 14, 30, None),
    "the rounds are flushed at exit": (each("INFO: [ROUND {n}]", 1, 5) + "INFO: Run finished 5 round(s)\n" + each("Round {n}: loss 0.5", 1, 5), 5, None, "finished"),
    "other rounds follow the end": (each("INFO: [ROUND {n}]", 1, 5) + "INFO: Run finished 5 round(s)\n" + each("Round {n}: loss 0.5", 1, 4), 5, None, None),
    "a second stage has a bar of its own": (each("step {n}0 loss 0.5", 0, 3) + "".join(bar("", n, 60, 1) + f"\nstep {n} loss 0.5\n" * (n % 10 == 0) for n in range(58)) + "\n", 57, 60, None),
    "a logged bar that has not begun": ("Progress on: -/900 rate:- remaining:? elapsed:00:01 postfix:-\n", 0, 900, None),
    "each round's clients have a bar": ("".join(f">> ===== Round {n} : [1, 8] =====\n" + bars("", 4, 4, ", loss=0.5") * 2 for n in range(1, 8)), 7, None, None),
    "a program is refused after a script's set-up": ("+ TRAIN_ITERS=15\n+ python -m a --lr-warmup-iters 2\n/opt/bin/python: No module named a\n", None, None, "failed"),
    "rounds hold their clients' epochs": ("".join(worker(9, each("Epoch {n}/3: loss=0.2", 1, 3)) + f"[Round {n}] Client0 Mean=0.74\n" for n in range(1, 8)), 7, None, None),
    "PBS deletes a job": (steps(0, 5) + "   Exit Status:   271 (Linux Signal 15)\n", 4, None, "cancelled"),
    "PBS ends a job at its limit": (steps(0, 5) + "   Exit Status:   -29\n", 4, None, "time_limit"),
    "a setting that ends in round": ("{'coms_per_round': 1, 'mu': 0.5}\n", None, None, None),
    "Ctrl-C is printed over another line": (steps(0, 5) + "KeyboardInterruptoch.append(loss)\n", 4, None, "interrupted"),
    "an early stop, and a long matrix": (each("Epoch {n}/70: train loss 0.2", 1, 7) + "Early stopping at epoch 7\n" + each(" [0.{n} 0.5]", 1, 300), 7, 70, "finished"),
    "a bar that is cut off in its clock": ("Training:  3%| | 15863/500000 [11:2\n", 15863, 500000, None),
    "a table's cell with a total": (each("| iteration | {n}/90 |", 1, 7), 7, 90, None),
    "a bar of images beside lines of steps": ("".join(f"{n}%|# | {n}/90 [00:0{n}<02:00, 5.5img/s]\nstep {n} loss 0.5\n" for n in range(1, 8)), 7, 90, None),
    "Numba's warnings": ("a.py:7: NumbaWarning:\nFile \"a.py\", line 87:\ndef f(x):\n    ^\nDuring: typing of call at a.py (9)\n", None, None, None),
    "YOLO validates its best weights": (bars("  3/99  2.4G  0.029  32  640", 9, 9) + "4 epochs completed in 0.6 hours.\n" + bars("   Class  Images  P  R", 4, 4), 9, 9, "finished"),
    "an epoch's number": (each("Epoch num {n}| train loss 0.19", 1, 7), 7, None, None),
    "a cluster is set up": ("Done.\nRay cluster setup complete.\nSUCC scripts.py:9 -- Ray runtime started.\n", None, None, None),
    "wandb closes an offline run": (steps(0, 5) + "wandb: You can sync this run to the cloud by running:\n", 4, None, "finished"),
    "a checkpoint's name among the settings": ("{'max_steps': None, 'loss': 1.0, 'path': 'a/epoch=9-step=112779.ckpt'}\n", None, None, None),
    "losses are flushed after wandb's summary": (bars("Train", 4, 9) + "wandb: Synced 5 files\n" + each("Loss: 0.{n}", 1, 6), 4, 9, "finished"),
    "two long bars take turns": (("".join(bar("", n, 8, 500) for n in range(9)) + "".join(bar("", n, 5, 300) for n in range(6))) * 2, 5, 5, None),
    "one trial says that it is done": ("Trial status: 2 RUNNING\n" + worker(9, steps(0, 5) + "Training complete\n"), 4, None, None),
    "one trial's bar is full": ("Trial status: 1 TERMINATED | 2 RUNNING\n" + worker(9, bars("Train", 9, 9)), 9, 9, None),
    "a checkpoint is loaded": ("INFO ==> Loading parameters from checkpoint a.pth\nINFO ==> Done\nINFO Freeze a.weight\n", None, None, None),
    "a sweep's agent starts its next run": ("wandb: Synced 5 files\nwandb: Agent Starting Run: ab with config:\nwandb:  lr: 0.1\n", None, None, None),
    "transformers trains the next model": (steps(0, 5) + "{'train_runtime': 9.0}\n***** Running training *****\n", 4, None, None),
    "Keras times its epoch": ("Epoch 1/90\n50/50 - 37s - loss: 1.4 - 37s/epoch - 24ms/step\n", 50, 50, None),
    "nanoGPT": (each("iter {n}: loss 3.2100, time 120.00ms, mfu 30.00%", 0, 9) + "step 9: train loss 3.1, val loss 3.2\n", 9, None, None),
    "a speedrun": (each("step:{n}/9 train_time:{n}00ms step_avg:100.00ms", 1, 9) + "step:9/9 val_loss:3.2 train_time:900ms\n", 9, 9, "finished"),
    "padded counts": (each("step 0000{n}/00010 ({n}0.00%) | loss: 3.1 | dt: 90.00ms", 0, 9), 9, 10, "finished"),
    "MaxText": (each("completed step: {n}, seconds: 1.2, TFLOP/s/device: 9.0, loss: 8.1", 0, 5), 5, None, None),
    "mmengine": (each("01/02 10:00:00 - mmengine - INFO - Iter(train) [  {n}0/900]  lr: 1e-4  eta: 0:10:00  loss: 0.5", 1, 5) + "mmengine - INFO - Iter(val) [ 5/9]  eta: 0:00:01\n", 50, 900, None),
    "mmengine's epochs": (each("mmengine - INFO - Epoch(train)  [2][ {n}0/90]  lr: 1e-4  loss: 0.5", 1, 5), 50, 90, None),
    "detectron2": (each("[01/02 10:00:00 d2.utils.events]:  eta: 1:00:00  iter: {n}9  total_loss: 1.5  loss_cls: 0.4", 1, 3), 39, None, None),
    "an epoch's batches": (each("Epoch: [3]  [ {n}0/90]  eta: 0:01:00  lr: 0.001  loss: 2.1 (2.2)", 1, 4) + "Test:  [ 0/9]  eta: 0:00:05  loss: 1.0 (1.0)\n", 40, 90, None),
    "Keras": ("".join(f"Epoch {n}/3\n50/50 [==============================] - 1s 9ms/step - loss: 0.5 - val_loss: 0.6\n" for n in (1, 2, 3)), 50, 50, "finished"),
    "Keras, early": ("Epoch 1/3\n50/50 ━━━━━━━━━━━━━━━━━━━━ 1s 9ms/step - loss: 0.5\nEpoch 2/3\n 7/50 ━━━━━━━━━━━━━━━━━━━━ 1s 9ms/step - loss: 0.5\n", 7, 50, None),
    "NeMo": (each("Training epoch 0, iteration {n}/99 | lr: 1e-05 | global_batch_size: 8 | global_step: {n} | reduced_train_loss: 9.1", 0, 5), 5, 99, None),
    "OLMo": (each("INFO [step={n}/90]\n    train/CrossEntropyLoss=9.1", 1, 4), 4, 90, None),
    "XGBoost": (worker(9, each("[10:00:0{n}] [{n}]\ttrain-logloss:0.5\teval-logloss:0.6", 0, 8)), 8, None, None),
    "LightGBM": (each("[{n}]\tvalid_0's l2: 0.25", 1, 8), 8, None, None),
    "Tune's results": (each("Result for t_0:\n  done: false\n  iterations_since_restore: {n}\n  training_iteration: {n}", 1, 4), 4, None, None),
    "Train's old output": (each("Training finished iteration {n} at 2026-01-02 10:00:0{n}. Total running time: {n}s\n│ loss     0.5 │\n│ training_iteration     {n} │", 1, 4), 4, None, None),
    "Train's old ending": (each("Training finished iteration {n} at noon.", 1, 4) + "Training completed after 4 iterations at noon.\n", 4, None, "finished"),
    "one trial of two is done": ("Trial a_0 finished iteration 9 at noon\nTrial a_0 completed after 9 iterations at noon\nTrial a_1 finished iteration 1 at noon\n", 9, None, None),
    "RLlib's loop": (each("iter={n} R=21.5", 0, 5), 5, None, None),
    "epochs with an accuracy": (each("Epoch {n}/5 - train_loss: 0.5 - val_acc: 0.9", 1, 5), 5, 5, "finished"),
    "epochs and their bars": ("".join(bars(f"Epoch {n}/2", 6, 6, ", loss=0.5") + f"Epoch {n} loss 0.4\n" for n in (1, 2)), 6, 6, "finished"),
    "the first of two epochs": (bars("Epoch 1/2", 6, 6, ", loss=0.5"), 6, 6, None),
    "batches that end each epoch": (each("batch {n}/4 loss 0.5", 1, 4) * 2, 4, 4, None),
    "a bar of rollouts' epochs": (bars("Generating Rollout Epochs", 1, 2), None, None, None),
    "turns under a trainer": ("Total training steps: 38\n" + each("step:  {n}", 0, 4), None, None, None),
    "Ctrl-C in a trainer's words": (steps(0, 5) + "Keyboard interruption. Stopping\n" + trace("ConnectionResetError: reset by peer", "run"), 4, None, "interrupted"),
    "rounds": (each("INFO :   [ROUND {n}]", 1, 4), 4, None, None),
    "a long bar, then a crash": (bar("", 500, 500, 9) + "\n" + CRASH, 500, 500, "failed"),
    "a long bar, then other work": (bar("", 500, 500, 9) + "\nBuilding the model\n", None, None, None),
    "a notice on the end of an endless bar": ("\r12it [00:06,  2.00it/s]" + CANCELLED, None, None, "cancelled"),
    "a time after each epoch": (each("epoch {n} loss 0.5\nTraining time: {n}.5 min", 1, 4), 4, None, None),
    "a time at the end": (each("epoch {n} loss 0.5", 1, 4) + "Training time: 9.5 min\n", 4, None, "finished"),
    "SIGTERM long after a stage was done": ("Done.\n" + chatter(200) + "*** SIGTERM received at time=1 on cpu 3 ***\n", None, None, "cancelled"),
    "an inner bar": ("".join(bars("Training", 4, 4) + f"step {n} reward 0.5\n" for n in range(1, 4)) + bars("Training", 2, 4), 3, None, None),
    "a stale bar": (bar("Training", 0, 900, 1) + "\n" + steps(1, 30), 29, 900, None),
    "a bar ahead of buffered lines": (verl(1) + verl(2) + worker(7, bar("Training Progress", 2, 90, 1)[1:] + "\n" + bar("Training Progress", 6, 90, 1)[1:]), 6, 90, None),
    "only verl's first validation": ("step:0 - val-core/math/acc/mean@1:0.5\n" + bar("Training Progress", 0, 90, 1), 0, 90, None),
    "transformers ends": (bars("", 8, 8) + "{'loss': 0.5, 'epoch': 1.0}\n{'train_runtime': 8.0, 'train_loss': 0.5}\n" + bar("", 8, 8, 1) + "\n" + bars("", 5, 5), 8, 8, "finished"),
    "transformers ends with no loss": (bars("", 8, 8) + "{'train_runtime': 8.0, 'train_loss': 0.5}\n", 8, 8, "finished"),
    "a dict on the end of a bar": (bar("", 3, 8, 1) + "{'loss': 0.5, 'epoch': 0.3}\n", 3, 8, None),
    "steps with no readings": (each("epoch 0, step {n}", 1, 4), 4, None, None),
    "iterations in a sentence": (each("starting iteration {n} on 0\nfinished iteration {n} on 0", 1, 4), 4, None, None),
    "batches with no readings": (each("elapsed 9.5 | epoch=2 | batch= [{n}1/90]", 1, 4), 41, 90, None),
    "a bar written as lines": (each("Step {n}00: loss=0.5\nProgress on: {n}00it/2.0kit rate:1.4it/s remaining:09:00 elapsed:0{n}:00", 1, 4), 400, 2000, None),
    "workers start, and the job succeeds": (bars("Starting", 8, 8) + "Job 'a' succeeded\n", None, None, "finished"),
    "a sampler's bars": (bars("Denoise", 4, 4) * 2 + bars("Denoise", 2, 4), None, None, None),
    "a trial's error file": ("Failure # 1\n" + task_error(5, "TypeError: x").partition("Error): ")[2], None, None, "failed"),
    "a task that is tried again": ("(raylet) There are 2 retries remaining, so the task will be retried.\n" + task_error(5, "TypeError: x").partition("Error): ")[2], None, None, None),
    "srun refuses the step": ("srun: error: Unable to create step for job 7: Bad gres\n", None, None, "failed"),
    "a logged error, and the trailers": (steps(0, 5) + trace(OOM, "main") + each("wandb: {n}", 1, 9) + "wandb: Synced 5 files\nJob finished\n", 4, None, "failed"),
    "a thread's error at exit": (steps(0, 5) + "Training finished\nException in thread a:\n" + trace("EOFError", "run"), 4, None, "finished"),
    "a site's epilog": (steps(0, 5) + "State: TIMEOUT (exit code 0)\n", 4, None, "time_limit"),
    "a pipeline's stages": (each("Step {n}/4: preparing stage {n}", 1, 4), None, None, None),
    "a build's stages": (each("[{n}/4] c++ -o loss.o", 1, 4), None, None, None),
    "settings": ("  Gradient Accumulation steps = 4\n  Total optimization steps = 90\nwarmup_steps: 5, loss: ce\nsteps: 100, loss_scale: 1.0\n", None, None, None),
    "a crash after the last step": (each("step {n}/5 loss 0.5", 1, 5) + CRASH, 5, 5, "failed"),
    "a script says done after a crash": (steps(0, 5) + CRASH + "Training completed!\n", 4, None, "failed"),
    "and after a crash at the start": (CRASH + each("wandb: {n}", 1, 20) + "Job finished at noon\n", None, None, "failed"),
    "a stage says done": ("Loading data\nDone.\nLoading model weights\n", None, None, None),
    "a promise to finish": (steps(0, 5) + "The model is saved when training is done\n", 4, None, None),
    "an epoch is finished": (steps(0, 5) + "Epoch 1 training finished\n", 4, None, None),
    "a worker says done": (worker(5, steps(0, 5) + "Finished Training\n"), 4, None, "finished"),
    "wandb's summary": (steps(0, 5) + "wandb: Run summary:\nwandb:  loss 0.5\nwandb:  train/global_step 4\nwandb: Synced 5 W&B file(s)\n", 4, None, "finished"),
    "an error at exit": (steps(0, 5) + "Training complete.\nException ignored in: <function a>\n" + trace("TypeError: x", "__del__"), 4, None, "finished"),
    "a script's exit code": (steps(0, 5) + "Job finished with exit code 1\n", 4, None, "failed"),
    "and a good one": (steps(0, 5) + "Job finished with exit code 0\n", 4, None, "finished"),
    "Ctrl-C under torchrun": (steps(0, 5) + "W0102 api.py:7] Received 2 death signal, shutting down workers\n" + rank(0, trace("KeyboardInterrupt")) + rank(1, trace(GLOO)) + trace("torch.distributed.elastic.multiprocessing.api.SignalException: Process 9 got signal: 2"), 4, None, "interrupted"),
    "a hang-up": (steps(0, 5) + trace("torch.distributed.elastic.multiprocessing.api.SignalException: Process 9 got signal: 1"), 4, None, "interrupted"),
    "Ctrl-C and a loader's death": (steps(0, 5) + "^C" + trace("KeyboardInterrupt") + trace("RuntimeError: DataLoader worker (pid 9) exited unexpectedly"), 4, None, "interrupted"),
    "Ctrl-C after a crash": (rank(1, trace(OOM)) + trace("KeyboardInterrupt"), None, None, "failed"),
    "scancel": (steps(0, 5) + "srun: Job step aborted: Waiting up to 32 seconds\n" + CANCELLED.replace("JOB 42", "STEP 42.0") + CANCELLED + rank(0, trace(GLOO)), 4, None, "cancelled"),
    "SIGTERM": (steps(0, 5) + "*** SIGTERM received at time=1 on cpu 3 ***\n", 4, None, "cancelled"),
    "glog's SIGTERM": (steps(0, 5) + "*** SIGTERM (@0xfe7c) received by PID 44 (TID 0x2b) from PID 65; stack trace: ***\n    @     0x2b70 (unknown)\n", 4, None, "cancelled"),
    "an exit code after a long command": (steps(0, 5) + f"[ERROR] [launch.py:325:sigkill_handler] {['--option'] * 300} exits with return code = 1\n", 4, None, "failed"),
    "an engine's core dies": (worker(5, "ERROR 04-27 18:09:47 [core_client.py:600] Engine core proc EngineCore_DP0 died unexpectedly, shutting down client.\n"), None, None, "failed"),
    "a download with no title": (bar("", 0, 170498071, 1) + bar("", 170498071, 170498071, 1e-7) + "\n" + each("Trial a_0 finished iteration {n} at noon", 1, 2), 2, None, None),
    "Tune's limit": ("{'lr': 0.1, 'training_iteration': 1000}\n" + each("Trial a_0 finished iteration {n} at noon", 1, 8), 8, None, None),
    "a bar that never moves": ("Training: |   | 0/? [00:00<?, ?it/s]\n" + each("Validation: |   | 0/? [00:00<?, ?it/s]INFO Epoch {n}: loss 5.3", 0, 9), 9, None, None),
    "a mean loss": (each("Step: {n} | Loss (Avg): 7.44", 1, 2), 2, None, None),
    "an index": (each("iteration index: {n}00, batch loss: 69.1", 1, 2), 200, None, None),
    "a step of Ray's is cancelled after the work": (steps(0, 5) + "Training finished.\n" + CANCELLED.replace("JOB 42", "STEP 42.1") + "srun: error: n2: task 0: Exited with exit code 1\n", 4, None, "finished"),
    "a server shuts down after its worker died": (worker(5, "ERROR Worker proc VllmWorker-1 died unexpectedly\n") + worker(6, "INFO:     Shutting down\nINFO:     Waiting for application shutdown.\nINFO:     Application shutdown complete.\nINFO:     Finished server process [6]\n"), None, None, "failed"),
    "DeepSpeed's Ctrl-C": (steps(0, 5) + "[INFO] [launch.py:328:sigkill_handler] Main process received SIGINT, exiting\n", 4, None, "interrupted"),
    "SGLang's SIGTERM": ("[2026-06-01 04:38:43] SIGTERM received. Draining requests and shutting down...\n", None, None, "cancelled"),
    "a server is shut down": ("INFO:     Shutting down\nINFO:     Application shutdown complete.\n", None, None, "shut_down"),
    "and another starts": ("INFO:     Application shutdown complete.\n" + chatter(9), None, None, None),
    "Ray's agent fails beside the job": (AGENT * 2 + CANCELLED, None, None, "cancelled"),
    "and right after its end": (trace("ray.tune.error.TuneError: Trials did not complete") + AGENT, None, None, "failed"),
    "a script says done after Ctrl-C": ("Stop signal received (e.g. via SIGINT/Ctrl+C)\n" + chatter(12) + "Training completed!\n", None, None, "interrupted"),
    "wandb's footer follows a crash too": (steps(0, 5) + "wandb: Find logs at: a/logs\n", 4, None, None),
    "the final model is saved": (steps(0, 5) + "Saved final model to a.zip\n", 4, None, "finished"),
    "all iterations are done": (steps(0, 5) + "Finished after 5 iterations.\n", 4, None, "finished"),
    "Tune lists its ended trials": ("Number of trials: 4 (4 TERMINATED)\n| Trial name | status | iter |\n" + each("| a_{n} | TERMINATED | {n} |", 1, 4), 4, None, "finished"),
    "one step of an epoch": ("epoch 0, step 1\n" + CRASH, 1, None, "failed"),
    "one epoch of many": ("Epoch [8/9] - Total: 0.0028\n", 8, 9, None),
    "batches that are done": (each("batch {n}/30 done", 1, 4), 4, 30, None),
    "rounds of several seeds": (each("INFO :   [ROUND {n}]", 1, 4) * 2 + "INFO :   Run finished 4 round(s) in 9.1s\n", 4, None, "finished"),
    "steps with an accuracy": (each("Iter {n}: \taccuracy is 13.9", 1, 4), 4, None, None),
    "a callback's error": ("Exception in callback f()\nhandle: <Handle f()>\n" + trace("ValueError: x", "f"), None, None, None),
    "ticks": (each("tick {n}   kimg {n}0.0   time 3d", 1, 2), 2, None, None),
    "a bar of examples": ("#2:   0%|   | 0/36771 [00:00<?, ?ex/s]\n" + CRASH, None, None, "failed"),
    "a bar that reads the training set": (bars("Reading training features", 2, 5), None, None, None),
    "a padded total": ("Epoch:  20 [  1585/  2000], loss: 0.5\n", 1585, 2000, None),
    "brief bars between epochs": ("".join(f"Epoch: {n}, Train loss: 0.5\n" + bar("", 3, 3, 1) + "\n" for n in (1, 2)), 2, None, None),
    "an export's bar after transformers": (bars("", 8, 8) + "{'train_runtime': 8.0, 'train_loss': 0.5}\n" + bars("", 32, 32) + CRASH, 8, 8, "failed"),
    "DAPO's bar counts batches": ("".join(f"step:{n} - train/num_gen_batches:3\n" + bar("Training Progress", 3 * n, 90, 1) + "\n" for n in (1, 2, 3)), 3, 90, None),
    "mpirun refuses": ("There are not enough slots available in the system to satisfy the 4\n" + chatter(20), None, None, "failed"),
    "Ray's long word on memory": (trace("ray.memory_monitor.RayOutOfMemoryError: More than 95% is used", "run") + "PID\tMEM\tCOMMAND\n" + each("{n}\t1.{n}GiB\tray::IDLE", 1, 9) + "In addition, up to 1 GiB of shared memory is used\n", None, None, "failed"),
    "an epoch's length": (each("[Epoch: {n}] | Train loss: 1.07 | Steps: 4", 0, 9), None, None, None),
    "ray job stop": (steps(0, 5) + "Job 'raysubmit_1' was stopped\n", 4, None, "cancelled"),
    "Ray quotes a failed job's log": ("Running entrypoint for job a: python a.py\n" + START + CRASH + "Job 'a' failed\nStatus message: Job entrypoint command failed with exit code 1, last available logs (truncated to 20,000 chars):\nRunning entrypoint for job a: python a.py\n" + START + CRASH, None, None, "failed"),
    "a cluster is stopped after the work": (steps(0, 5) + "Training finished.\nsrun: error: n2: task 0: Terminated\n" + CANCELLED.replace("JOB 42", "STEP 42.0"), 4, None, "finished"),
    "another rank's first lines come late": ("Using 8 GPUs, seed 7\n" + CRASH + "Using 8 GPUs, seed 7\n" + child_failed(1), None, None, "failed"),
    "one seed of many is done": (steps(0, 5) + "3 epochs completed in 0.1 hours.\nStarting iteration 60/100\n", 4, None, None),
    "all episodes are done": (each("Episode {n}: reward 3", 1, 4) + "Finished total of 4 episodes\n", 4, None, "finished"),
    "a setting named as fairseq's count": ("  num_updates: 50\n" + CRASH, None, None, "failed"),
    "training took so long": (steps(0, 5) + "LOGS - Training took 01:45:11.12\n", 4, None, "finished"),
    "a final score": (steps(0, 5) + "**** Final test accuracy: 96.87. ****\n", 4, None, "finished"),
    "a download that is last drawn half full": (bar("", 9, 90, 1e-7) + bar("", 50, 90, 1e-7) + "\n" + each("Trial a_0 finished iteration {n} at noon, loss 0.5", 1, 4), 4, None, None),
    "DeepSpeed's start": ("[Rank 0] step=0, skipped=0, lr=[0.0]\n" + CRASH, None, None, "failed"),
    "each rank prints the usage": ("Setting OMP_NUM_THREADS environment variable\n" + USAGE * 3 + child_failed(2), None, None, "failed"),
    "two jobs' long bars in one file": ("".join(bar("", n, 900, 60) for n in (50, 30, 51, 31)) + "\n" + bar("", 31, 90000, 1) + bar("", 32, 900, 60), 32, 900, None),
    "a second run says done too": ((steps(0, 5) + "Training Finished\n") * 2, 4, None, "finished"),
    "a site's memory watchdog": ("ERROR:watch:This job has exceeded its memory quota and will be terminated\n", None, None, "failed"),
    "Flower's crash": (trace("TypeError: x", "fit") + "ERROR : Your simulation crashed :(.\n" + chatter(9), None, None, "failed"),
    "EasyR1": ("Total training steps: 9\n" + each("Step {n}\nactor:\n  entropy_loss: 0.5", 0, 4), 4, 9, None),
    "losses after a bar of data": (bar("", 900, 900, 0.1) + "\n" + each("train loss = 0.{n}", 1, 4), None, None, None),
    "minibatches": (each("Minibatch {n} / 9, loss: 1.6", 1, 4), 4, 9, None),
    "Flower's rounds, beside a client's epochs": (each("fit_round {n}: strategy sampled 5 clients\nepoch: 1\nepoch: 2\nepoch: 3", 1, 9) + "FL finished in 5.8\n", 9, None, "finished"),
    "Flower's first round": ("INFO :      [ROUND 1]\n", 1, None, None),
    "Keras stops early": ("Epoch 4/9\n50/50 - 1s 9ms/step - loss: 0.5\nEpoch 4: early stopping\n" + chatter(300), 50, 50, "finished"),
    "swift's end": (each("{{'loss': 0.5, 'global_step/max_steps': '{n}/90'}}", 1, 4) + "[INFO:swift] End time of running main: 2026-01-02\n", 4, 90, "finished"),
    "a count before its loss": (bars("", 1, 1) + each("[{n} | 7.5] loss=0.04 avg=0.06", 1, 9), 9, None, None),
    "PyTorch's CIFAR tutorial": (each("[2,  {n}000] loss: 1.3", 1, 4), 4000, None, None),
    "a loss after some epochs": (each("Loss after {n} epochs: 0.019", 1, 5), 5, None, None),
    "Lightning's first title is no outer bar": ("".join(bar("Training", 0, n, 1) + bars("Epoch 0", 9, n, ", loss=1") for n in (70, 80, 90)), 9, 90, None),
    "later epochs than the bar's": (bars("Epoch 2", 9, 9) + each("Epoch {n}, global step {n}0: 'val' was not in top 1", 3, 8), 80, None, None),
    "a slip in the script after SIGTERM": (steps(0, 5) + "Terminated\nrun.sh: 9: --lr=1: not found\n", 4, None, "cancelled"),
    "Ctrl-C in a library, which then stumbles": (trace("KeyboardInterrupt", "wandb/init.py:init") + DURING + trace("AssertionError", "<module>", "wandb/init.py:init"), None, None, "interrupted"),
    "an error that it has caught before": (steps(0, 2) + trace(OOM, "fit") + steps(2, 4) + trace(OOM, "fit") + "collecting\n", 3, None, None),
    "a round's summary after a caught error": ("fit_round 1: sampled\n" + trace(OOM, "fit") + "fit_round 1 received 0 results\n", 1, None, None),
    "a model's table of layers": ("0 | net | Net | 9 M\n1 | loss 0 | Loss | 0\n", None, None, None),
    "finish training": (steps(0, 5) + "Finish Training\n", 4, None, "finished"),
    "it has yet to finish training": (steps(0, 5) + "3 hours to finish training\n", 4, None, None),
    "ended or interrupted": (steps(0, 5) + "===== 训练结束/中断 =====\n", 4, None, None),
    "YOLO scans its labels": (bars("train: Scanning labels/train.cache", 9, 9), None, None, None),
    "Flower catches a client's error": ("[ROUND 1]\n" + trace("KeyError: 1", "fit") + DURING + trace("flwr.client.ClientAppException: 1", "run"), 1, None, None),
    "each epoch names its length": (each("Epoch: {n}, Steps: 264 | Train Loss: 0.5", 1, 5), 5, None, None),
    "a small download": (" 64%|###  | 1057792/1648877 [00:00<00:00, 10533578.71it/s]\n", None, None, None),
    "a bar whose title is its readings": (bar("", 1, 90, 1) + "".join(bar(f"d: {1 - n};gen: 0.1", n, 90, 1) for n in range(1, 9)), 8, 90, None),
    "an agent's rounds": ((bar("Multi-agent rounds", 0, 15, 1) + bars("Multi-agent rounds 1/15 | Active episodes: 1", 3, 15)) * 3, None, None, None),
    "end training": (steps(0, 5) + "End training....\n" + trace("OSError: handle is closed", "run"), 4, None, "finished"),
    "a traceback that is cut off": (bars("", 9, 9, ", loss=1") + CRASH.partition("KeyError")[0], 9, 9, "failed"),
    "a hook's traceback that is cut off": (bars("", 9, 9, ", loss=1") + trace("KeyError", "hook").partition("KeyError")[0], 9, 9, None),
    "an epoch and its batch": (each("INFO:root:[1,  {n}00/ 2562] - [Loss: 0.7585]", 1, 4), 400, 2562, None),
    "an epoch begins": (each("Start training epoch {n}, 3511 iters per inner epoch.", 0, 4), 4, None, None),
    "a script exits with 0 after a crash": (steps(0, 5) + CRASH + "-----\nJob 'a' succeeded\n-----\n", 4, None, "failed"),
    "a job succeeds after a task's error": (steps(0, 5) + trace(OOM, "fit") + "Job 'a' succeeded\n", 4, None, "finished"),
    "a cancelled task": (steps(0, 5) + trace("ray.exceptions.TaskCancelledError: Task: 1 was cancelled.", "fit"), 4, None, None),
    "CatBoost": (each("{n}:\tlearn: 0.96\ttotal: 29m 57s\tremaining: 1s", 0, 4), 4, None, None),
    "finished, and when": (steps(0, 5) + "FINISHED 2026-04-05T17:43:09+00:00\n", 4, None, "finished"),
    "a bar that is drawn once": (bar("", 31, 50, 900) + "\n" + each("Train Epoch: {n} Train_loss: 0.5", 1, 37), 37, None, None),
    "a server that logs its requests' errors": (trace("KeyError: 1", "get") + chatter(9) + trace("OSError: 2", "put"), None, None, None),
    "an error in code that it was given": (trace("SyntaxError: x", "run") + DURING + 'Traceback (most recent call last):\n  File "<string>", line 2, in <module>\nNameError: y\n' + chatter(9), None, None, None),
    "an iteration starts": (each("Starting iteration {n}/100", 1, 5), 5, 100, None),
    "end-to-end training": (steps(0, 5) + "Mode: end-to-end training\n", 4, None, None),
    "a caught error, steps, and exit code 0": (CRASH + steps(0, 4) + "Job 'a' succeeded\n", 3, None, "finished"),
    "a caught error, a trainer's end, and exit code 0": (steps(0, 4) + CRASH + "`Trainer.fit` stopped: `max_epochs=3` reached.\nJob 'a' succeeded\n", 3, None, "finished"),
    "a validation bar with a prefix": (bars("Pretrained-val", 8, 9) + bar("Epoch 1/2", 20, 90, 1, ", loss=5.9") + "\n" + CRASH, 20, 90, "failed"),
    "pretraining": (bars("Pretraining", 4, 9) * 2, 4, 9, None),
    "a notice on the end of a bar of examples": ("Generating train split: 0 examples [00:00, ? examples/s]" + CANCELLED, None, None, "cancelled"),
    "WeNet's epoch and batch": (each("DEBUG TRAIN Batch 7/{n}00 loss 22.3 lr 0.001 rank 0", 1, 4), 400, None, None),
    "an epoch in a sentence": (each("At Epoch {n}, the loss from the state is 0.13", 1, 4), 4, None, None),
    "a round with any reading": (each("round {n}, avg wealth 1.5", 1, 4), 4, None, None),
    "PBS's exit status of 0": (chatter(3) + "   Exit Status:        0\n   Service Units: 3.2\n", None, None, "finished"),
    "PBS's exit status of 1": (chatter(3) + "   Exit Status:        1\n   Service Units: 3.2\n", None, None, "failed"),
    "Kaldi's exit code": (chatter(3) + "# Ended (code 0) at noon\n", None, None, "finished"),
    "vLLM's word for SIGTERM": (trace("KeyboardInterrupt: terminated"), None, None, "cancelled"),
    "one training ends and the next starts": (steps(0, 5) + "Finished Training small\nStart Training large\n", 4, None, None),
    "a later long bar": (bar("", 64, 105, 90) + "\n" + "".join(bar("", n, 61, 60) for n in range(30)), 29, 61, None),
    "Tune's column of iterations": ("| Trial name | status | training_iteration |\n| a_0 | RUNNING | 74 |\n", 74, None, None),
    "a bar closes after a crash": (bar("", 0, 9, 1) + "\n" + CRASH_AT_EXIT + bar("", 0, 9, 1) + "\n", 0, 9, "failed"),
    "a script says the same first and last": ("Stopping Ray cluster\nLoading the model\nRay has started\n" + CRASH + "Stopping Ray cluster\n", None, None, "failed"),
    "each rank prints its usage": (USAGE * 3, None, None, "failed"),
    "the old launcher's last words": (LAUNCH + steps(0, 5) + CRASH_AT_EXIT + LAUNCH + "Killing subprocess 7\nKilling subprocess 8\n", 4, None, "failed"),
    "an epoch and a bare number": (each("Epoch {n}: 168.5", 1, 4), 4, None, None),
    "a count of finished epochs": (each("{n} epochs have finished", 1, 4), 4, None, None),
    "an upload that has not begun": ("a.pt:   0%|  | 0.00/4.94G [00:00<?, ?B/s]\n  0%|  | 0.00/4.94G [00:00<?, ?B/s]\n", None, None, None),
    "a script's word of its exit code": (chatter(3) + "Job failed (exit 1), so nothing is copied\n", None, None, "failed"),
    "one step of one, again and again": (each("Step 1/1, loss: 0.{n}", 1, 4), 1, 1, None),
    "a brief bar that another follows": (bars("", 2, 311) + bars("", 3, 3), None, None, None),
    "bare steps beside bare epochs": (each("Epoch={n}, iteration=100\nEpoch={n}, iteration=200\nPerplexity after epoch {n}: 27.15", 1, 4), 200, None, None),
    "a global step with no readings": (each("Epoch: {n}, global_step={n}00\nEarly stopping at epoch 0 due to KL=0.43", 1, 4) + "model saved to runs/a/final_ckpt.pt\n", 400, None, "finished"),
    "a step at the end of a sentence": (each("target network replaced at step {n}0", 1, 4), 40, None, None),
    "saves at a step": (each("Saved checkpoint at step {n}0", 1, 4), None, None, None),
    "a count that stands beside one that moves": (each("Episode 1/1 completed. Reward: 0.1\n| total_timesteps | {n}00 |\n| loss | 0.5 |", 1, 12), 1200, None, None),
    "a brief bar that is only seen full": ((bar("Loss - 0.5", 16, 16, 1) + "\n" + chatter(3)) * 3, 16, 16, None),
    "a long bar that is only seen full": (bar("Training", 150, 150, 60) + "\n", 150, 150, "finished"),
    "Sacred's end": ("[INFO 15:30:35] pymarl Completed after 0:03:16\n", None, None, "finished"),
    "Sacred's failure": ("[ERROR 15:30:35] pymarl Failed after 0:00:01!\n" + trace("KeyError: 'y'", "fit") + chatter(5), None, None, "failed"),
    "unittest's failure": (trace("KeyError: 'y'", "fit") + "Ran 1 test in 2.0s\nFAILED (errors=1)\n" + chatter(5), None, None, "failed"),
    "the next command lacks a refused one's file": (USAGE + trace("FileNotFoundError: y.npy"), None, None, "failed"),
    "a refused program, and a script's last words": (USAGE + chatter(5), None, None, "failed"),
    "a bar that is drawn only at each epoch's start": ("".join("train:   0%|  | 0/900 [00:00<?, ?it/s]\n" + each(f"epoch: {e}/9, cur_iter={{n}}0/900, loss=0.5", 1, 4) for e in (1, 2)), 40, 900, None),
    "LeRobot's thousands": (each("step:{n}00 smpl:2K loss:0.5", 7, 9) + "step:5K smpl:2M loss:0.4\n", 5000, None, None),
    "mmdetection's validation is no round": (each("Epoch [2][{n}0/449] loss: 0.5", 1, 4) + "Epoch(val) [2][449]\tbbox_mAP: 0.2\n", 40, 449, None),
    "an epoch and the word begin": (each("Epoch {n} begin...", 1, 4), 4, None, None),
    "OpenPCDet's end": (steps(0, 5) + "****End evaluation kitti/a(default)****\n", 4, None, "finished"),
    "the driver's signal on the end of Ray's bar": ("\x1b[36m(pid=9) \x1b[0mMap: 2%|#| 1.00/64.0 [21:51<22:56:54, 1.31ks/it]\x1b[A*** SIGTERM received at time=1 on cpu 4 ***\n", None, None, "cancelled"),
    "a bar that is never drawn again": ("train:   0%|  | 0/900 [00:00<?, ?it/s]\nTrain: 37/80 ( 46%) [ 33/900 ( 2%)]  Loss: 0.5\n", 33, 900, None),
    "a refused program, and a warning": (USAGE + "+ OUTPUT='WARNING Failed to import Ray'\n", None, None, "failed"),
    "a tuner starts its next training": ("3 epochs completed in 0.1 hours.\nTuner: Starting iteration 46/50 with lr0\n", None, None, None),
    "losses in a wide table after an error": (CRASH + each("| loss               | 2{n}.1 |", 1, 4), None, None, None),
    "OpenAI's table": (each("| misc/total_timesteps    | {n}00 |", 1, 4), 400, None, None),
    "PyTorch's REINFORCE example": (each("Episode {n}00\tLast length:   405\tAverage length: 405.00", 1, 4), 400, None, None),
    "a rounded bar that is full": ("".join(f"Progress on: 29.{n}kit/30.0kit rate:1.2s/it elapsed:4:0{n}:00\nStep 29{n}00: loss=0.5\n" for n in range(5, 10)) + "Progress on: 30.0kit/30.0kit rate:1.2s/it elapsed:4:11:00\n", 30000, 30000, "finished"),
    "Lightning stops for another reason": (steps(0, 5) + "`Trainer.fit` stopped: No training batches.\n", 4, None, "finished"),
    "a script's name, after a logger's heading": (steps(0, 5) + "INFO - finished running fit.py\n", 4, None, "finished"),
    "a hook that fails too": (steps(0, 5) + 'Error in sys.excepthook:\nTraceback (most recent call last):\n  File "a.py", line 2, in hook\n', 4, None, "failed"),
    "children die one by one": ("".join(f"Process Process-{n}:\n" + trace("KeyError: 'y'", "run", "work") for n in (1, 2, 3)), None, None, "failed"),
    "Sacred's traceback after a download": ('Done!\nERROR:fit:Failed after 0:01:32!\n' + trace("KeyError: 'y'", "fit").replace("call last", "calls WITHOUT Sacred internals"), None, None, "failed"),
    "a traceback's heading over a bar": (bar("", 0, 90, 1) + "\n" + CRASH.replace("last):", "last):     | 17/90 [00:17<01:13, 1.00it/s, loss=1.7]"), 17, 90, "failed"),
    "a line over a bar's title": (bar("", 10, 90, 1) + bar("{'loss': 0.5}", 20, 90, 1) + bar("", 30, 90, 1), 30, 90, None),
    "YOLO": (each("     2/9   6.61G   0.077   0.011   77   640:  {n}0%|#  | {n}/10 [00:0{n}<00:01,  1.00it/s]", 1, 4), 4, 10, None),
    "YOLO's bars, cut short": (bar("", 0, 90, 1) + "\n" + each("     {n}/9   6.61G   0.077   0.011   77   640: 100%|#|", 0, 1), 1, 9, None),
    "a table of readings": (each("| iteration | {n} |\n| value_loss | 0.5 |", 1, 4), 4, None, None),
    "the GPUs' state, first and last": (GPU_REPORT + steps(0, 5) + "Early stopping after epoch 4\n" + GPU_REPORT, 4, None, "finished"),
    "a first epoch's heading": ("Epoch 0\n" + CRASH, 0, None, "failed"),
    "a setting that is named epoch": ("epoch: 100\n" + CRASH, None, None, "failed"),
    "an epoch's line of JSON": (each('{{"train_loss": 0.5, "test_acc": 70.1, "epoch": {n}}}', 0, 4), 4, None, None),
    "a bar that is epochs behind": ("Epoch 1/9: loss 0.5\n" + bars("train", 5, 90, ", loss=0.5") + each("Epoch {n}/9: loss 0.5", 2, 4), 4, 9, None),
    "an evaluation's padded count": (each("Val:  [  {n}0/2792]  eta: 0:01:00  loss: 0.3 (0.3)", 1, 4), None, None, None),
    "a loss with a name": (each("(step=000{n}) Train Loss mse: 0.18, Train Steps/Sec: 0.04", 1, 4), 4, None, None),
    "rounds with a return": (each("WARNING:round {n}, avg train return 0.5", 1, 4), 4, None, None),
    "an epoch's validation": (each("Epoch 3 Train batch {n}/9 | loss: 0.5", 1, 9) + each("Epoch 3 Validation batch {n}/5 | loss: 0.5", 1, 3), 9, 9, None),
    "a download overshoots its total": ("  0%|  | 0/4542 [00:00<?, ?it/s]\r8192it [00:01, 8192.00it/s]\n", None, None, None),
    "a limit of steps": (steps(0, 5) + "INFO Reached the limit. Stopping training.\n", 4, None, "finished"),
    "a logger's done": (steps(0, 5) + "2026-01-02 10:00:00.000 INFO: Done\n", 4, None, "finished"),
    "all done, and more": ("All done! The results are written.\n", None, None, "finished"),
    "a banner again before a last check": ("Trainer v8.1 on CUDA:0\nBuilding the model\nOpening the data\n" + steps(0, 9) + "9 epochs completed in 3.9 hours.\nTrainer v8.1 on CUDA:0\n" + bars("Class  Images", 1, 1), 8, None, "finished"),
    "a warning before each bar": ("".join(f"a.py:3: TqdmWarning: length {n} is large\n  process_map(work, items)\n" + bars("", 5, n) for n in (70, 80)), 5, 80, None),
    "a handler prints the error and exits with 0": (steps(0, 5) + "ERROR " + trace(OOM, "main") + WANDB_SUCCESS, 4, None, "failed"),
    "a handler prints the error and goes on": (steps(0, 5) + "ERROR " + trace(OOM, "main") + chatter(5) + WANDB_SUCCESS, 4, None, "finished"),
    "a sweep's run fails after its summary": (steps(0, 5) + "wandb: Run summary:\nRun ab12 errored:\n" + trace("KeyError: 'y'", "train"), 4, None, "failed"),
    "the best epoch": (each("Epoch {n} loss 0.5", 1, 9) + "Checkpoint epoch: 3 | loss: 0.2\nMin loss: 0.2 | Epoch: 3\n", 9, None, None),
    "an epoch that is the best": (each("Epoch {n} loss 0.5, the best epoch: 1", 1, 9), 9, None, None),
    "a checkpoint's name": ("open file: /a/epoch=8-step=773.ckpt\n", None, None, None),
    "a torn bar": (bars("Processing", 5, 90) + bar("", 6, 90, 1) + bar("Processing", 7, 90, 1), None, None, None),
    "a bar with no clock": (each("Training:  50%|## | {n}/9 [3.20it/s, loss=0.5]", 1, 4), 4, 9, None),
    "the next experiment": (each("Epoch {n}/3 loss 0.5", 1, 3) + "EXPERIMENT 2/2 - SEED 43\n", 3, 3, None),
    "iterations that start again": (each("Iteration {n}0: acc:71.5", 1, 5) * 2, 50, None, None),
    "batches of other work": (each("processing batch  {n} of  90", 1, 4), 4, 90, None),
    "a stream that gRPC closes": (steps(0, 5) + "ERROR:grpc._server:Exception iterating responses:\n" + trace("flwr.GrpcBridgeClosed", "grpc/a.py:take"), 4, None, None),
    "Ctrl-C in vLLM's server": (under("(APIServer pid=13) ", trace("KeyboardInterrupt")), None, None, "interrupted"),
    "vLLM's server refuses a request": (under("(APIServer pid=13) ", "ERROR " + trace("ValueError: too long", "vllm/a.py:chat") + 'INFO: "POST /v1/chat HTTP/1.1" 400 Bad Request\n'), None, None, None),
    "a server runs out of memory": ('INFO: "POST /v1/chat HTTP/1.1" 200 OK\nERROR ' + trace(OOM, "vllm/a.py:run"), None, None, "failed"),
    "a table's step, and a loop of one turn": (each("Update 1/1 loss 0.5\n| Step | {n}00 |", 1, 5), 500, None, None),
    "Lightning is told to stop": (bars("Epoch 0", 8, 40).rstrip() + "[rank: 0] Received SIGTERM: 15\n", 8, 40, "cancelled"),
    "a launch that could not import, and one that could": (trace("ImportError: no a", "<module>") + each("result {n}", 1, 61), None, None, None),
    "a launch that could not import": (trace("ImportError: no a", "<module>") + each("result {n}", 1, 59), None, None, "failed"),
    "a later stage's bar": (steps(0, 5) + "Training finished\n" + bars("Evaluating", 8, 50), 4, None, None),
    "a later stage's full bar": (steps(0, 5) + "Training finished\n" + bars("Evaluating", 50, 50), 4, None, "finished"),
    "a bar that was left early": (steps(0, 5) + bars("Evaluating", 8, 50) + "Training finished\n", 4, None, "finished"),
    "wandb exits within a later stage": (each("step {n}/5 loss 0.5", 1, 5) + "INFO - Starting the export\nwandb: Find logs at: a\n", 5, 5, None),
    "wandb succeeds after a later stage": (each("step {n}/5 loss 0.5", 1, 5) + "INFO - Starting the export\n" + WANDB_SUCCESS, 5, 5, "finished"),
    "a rank's share of the samples": (each("Train Epoch: 2 [{n}400/60000 ({n}0%)] Loss: 0.3", 1, 4), 4400, None, None),
    "settings hold a step and a loss": ("{'log_dir': 'a', 'num_workers': 4, 'seed': 1, 'w_loss': 0.1, 'step': [60, 90]}\n", None, None, None),
    "an evaluation's bar outlasts the training's": ("Total optimization steps = 900\n" + bar("", 90, 900, 1) + "\n" + bars("", 200, 272), 90, 900, None),
    "an epoch in brackets, and its validation": (each("train: [10][{n}/90] loss 0.5", 1, 7) + each("val: [10][{n}/50] loss 0.5", 1, 9), 7, 90, None),
    "rounds with only an accuracy": (each("Round {n}: Global Test Accuracy = 0.41", 1, 7), 7, None, None),
    "a script gives its program's exit code": (steps(0, 5) + "Ray Tune finished with exit code: 0\n", 4, None, "finished"),
    "a process exits with 0 before more steps": (steps(0, 5) + "The export exited with exit code 0\n" + steps(5, 9), 8, None, None),
    "all trials are completed": (steps(0, 5) + "[Ray Tune] All trials completed !\n", 4, None, "finished"),
    "a script catches its error, and says done": (trace("KeyError: 'y'", "fit") + "Seed: 1\nStage: basic\nTraining error\nTraining completed in 1.4 seconds\n", None, None, None),
    "the end names its best step": (steps(0, 5) + "Optimization complete with best score 0.5, on iteration 3\n", 4, None, "finished"),
    "two stages are completed": (steps(0, 5) + "Training and Evaluation completed!\n", 4, None, "finished"),
    "each step's line names its settings": (each('{{"dataset": "a", "optimizer": "sgd", "seed": 1, "step": {n}, "train_loss": 0.5}}', 1, 7), 7, None, None),
    "not all trials are completed": (steps(0, 5) + "Not all trials completed\n", 4, None, None),
    "Tune's result holds its settings": (each("{{'training_iteration': {n}, 'time_total_s': 9, 'config': {{'seed': 1, 'num_workers': 2, 'batch_size': 8}}}}", 1, 7), 7, None, None),
    "a later stage is logged": (each("step {n}/5 loss 0.5", 1, 5) + "INFO - Starting the export\n", 5, 5, None),
    "a print that was buffered": (each("step {n}/5 loss 0.5", 1, 5) + "Starting the work\n", 5, 5, "finished"),
    "a solver's turns": (each("[kmeans]: {n}it [00:01, 1.46it/s, iteration={n}]", 0, 2) * 2 + bars("", 1, 157), 1, 157, None),
    "from 0, with the last count as its total": (each("Epoch {n}/24 loss 0.5", 0, 23), 23, 24, None),
    "from 0, with the number of epochs": (each("Epoch {n}/25 loss 0.5", 0, 24), 24, 25, "finished"),
    "a game's moves": (each("Episode {n}/9 reward 0.5", 1, 3) + each("Step {n}: Action = Up, Reward = 16", 1, 9), 3, 9, None),
    "ray stop after a crash": (trace("KeyError: 'y'", "main") + each("VINFO scripts.py:844 -- Send termination request to {n}", 1, 2), None, None, "failed"),
    "a worker cannot register": (f"(raylet) core_worker.cc:9: Failed to register worker {'5e' * 28} to Raylet.\n", None, None, None),
    "counts with underscores": (each("step {n}_160 loss 0.5", 1, 5), 5160, None, None),
    "a bar that was no longer drawn": (bars("", 1, 900) + each("{{'loss': 0.5, 'epoch': 0.0{n}}}", 1, 9), 9, 100, None),
    "losses that waited in a buffer": (bars("", 90, 900) + CRASH_AT_EXIT + each("{{'loss': 0.5, 'epoch': 0.{n}}}", 11, 40), 90, 900, "failed"),
    "losses of a job that lives": (bars("", 90, 900) + each("{{'loss': 0.5, 'epoch': 0.{n}}}", 11, 40), 40, 100, None),
    "a few late losses": (bars("", 90, 900) + each("{{'loss': 0.5, 'epoch': 0.{n}}}", 11, 20), 90, 900, None),
    "a banner gives the epochs": (each("| Epoch {n}/9 |\nTrain Epoch: {n} Loss: 0.5", 1, 9), 9, 9, "finished"),
    "a banner, and its epoch not done": (each("| Epoch {n}/9 |\nTrain Epoch: {n} Loss: 0.5", 1, 8) + "| Epoch 9/9 |\n", 8, 9, None),
    "only one line of a step has the total": (each("Step: {n}0/90, ETA: 1h\nStep: {n}0 lr: 0.1", 1, 9), 90, 90, "finished"),
    "a last line without its loss": (each("[Epoch: 1] [{n}0/900] loss = 0.5", 1, 5) + "[Epoch: 1] [60/900]", 60, 900, None),
    "SUMO's Ctrl-C": (steps(0, 5) + "Interrupt signal received, trying to exit gracefully.\n", 4, None, "interrupted"),
    "a program that gives up": (steps(0, 5) + "Error: peer shutdown\nQuitting (on error).\n", 4, None, "failed"),
    "a bar cut to the terminal's width": (bars("Train", 4, 90) + "Train: 5%|#| 5/90 [00:05<00:09, 1.00it/s, loss=1.0, lr=0" + CRASH_AT_EXIT, 5, 90, "failed"),
    "rare steps among epochs": (each("Generating samples at epoch {n}", 0, 30) + "Step: 999 | Loss: 0.5\n" + each("Generating samples at epoch {n}", 31, 60), 60, None, None),
    "an epoch's last count": (each("Global Step: {n}01", 1, 9) + "Completed Epoch: 1 Global Step: 950\n", 950, None, None),
    "a launcher's bar of one job": (bars("", 0, 1) + chatter(9), None, None, None),
    "a later stage that counts": (each("step {n}/9 loss 0.5", 1, 9) + each("[{n}/50] - Acc: 0.5", 1, 8), 9, 9, None),
    "a later stage that is done": (each("step {n}/9 loss 0.5", 1, 9) + each("[{n}/50] - Acc: 0.5", 1, 50), 9, 9, "finished"),
    "a script that prints its own source": ("    step = 0\n" + each("step:{n}/9 train_time:9ms", 0, 9), 9, 9, "finished"),
    "done, and then a sentence with a condition": (steps(0, 5) + "Training completed. Wait after saving: 2\n", 4, None, "finished"),
    "a sentence, and then a promise": (steps(0, 5) + "Checkpoint saved. Will test when training is complete\n", 4, None, None),
    "an evaluation that joins Ray again": (START + steps(0, 5) + "Trial status: 1 TERMINATED\n" + START + chatter(9) + "SUCC scripts.py:9 -- Stopped all 7 Ray processes.\n", 4, None, "finished"),
    "SIGTERM, as a Chinese shell says it": (steps(0, 5) + "a.sh: 行 3: 70080 已终止      python a.py\n", 4, None, "cancelled"),
    "the epoch of a model that it loads": ("Load pretrained model at Epoch: 1\n", None, None, None),
    "the settings of Tune's best trial": ("Trial a_0 finished iteration 2\nCurrent best trial: a_0 with loss=0.5 and params={'batch': 32}\n", 2, None, None),
    "a title that another line has cut in two": (bars("Embedding", 20, 40) + "Embeddi\nng: 52%|#| 21/40 [00:21<00:19, 1.00it/s]\n", None, None, None),
    "fastai's table": ("epoch  train_loss  valid_loss  time\n" + each("{n}  0.5  0.6  00:12", 0, 7), 7, None, None),
    "DomainBed's table": ("env0_acc  epoch  loss  step\n" + each("0.9  1.5  0.6  {n}00", 0, 7), 700, None, None),
    "a table as CSV": ("step,loss,lr\n" + each("{n},0.5,1e-4", 1, 7), 7, None, None),
    "a table of no training": ("step  name  size\n" + each("{n}  0.5  0.6", 1, 7), None, None, None),
    "a shell in Chinese": (chatter(3) + "a.sh: 行 28: 未预期的符号“done”附近有语法错误\n", None, None, "failed"),
    "a model's layers after a table": ("Epoch  box_loss  Size\n" + each("{n}  -1  Conv", 1, 7), None, None, None),
    "a step that is only announced": (each("step {n} loss 0.5", 1, 9) + "epoch 0, step 10\n", 9, None, None),
    "an epoch's time is no count": (each("Epoch {n}, KNN accuracy train: 0.5\ntime taken for epoch 0:02:1{n}.7 at 0.5", 1, 9), 9, None, None),
    "an evaluation's script between epochs": (steps(0, 5) + "Evaluation script is done.\n[INFO] Start training epoch 2.\n", 4, None, None),
    "a lone epoch beside transformers' lines": ("Starting epoch 1\n" + each("{{'loss': 0.5, 'epoch': {n}.25}}", 1, 9), 25, 100, None),
    "a bar that was drawn once": (bar("", 29, 900, 1, "") + "\n" + each("Time steps: {n}00", 1, 8), 800, None, None),
    "a bar past its total": (bars("", 88, 90) + "95it [21:35, 1.00it/s]\n", 95, None, None),
    "verl's bar past its total": ("Total training steps: 7500\n" + "".join(bar("Training Progress", n, 8, 1, "") + f"\nstep:{n} - a/b:1\n" for n in range(9)) + "Training Progress: 9it [00:09, 1.00s/it]\nstep:9 - a/b:1\n", 9, None, None),
    "rounds, and a client's epoch": (each("Round {n}", 1, 20) + worker(9, "Epoch 1| Train Loss: 0.8\n") + each("Round {n}", 21, 30), 30, None, None),
    "an error, and a buffer": (trace("KeyError: 'y'", "<module>") + each("Validation loss: 0.{n}", 1, 299), None, None, "failed"),
    "an error, and more than a buffer": (trace("KeyError: 'y'", "<module>") + each("Validation loss: 0.{n}", 1, 300), None, None, None),
    "TensorFlow's estimator": (chatter(3) + "INFO:tensorflow:prediction_loop marked as finished\n", None, None, "finished"),
    "verl's bar outruns its last step": ("".join(bar("Training Progress", n, 8, 1, "") + f"\nstep:{n} - a/b:1\n" for n in range(9)) + "Training Progress: 11it [00:11, 1.00s/it]\n", 8, 8, "finished"),
    "a script that catches Ctrl-C": (steps(0, 5) + "Training interrupted.\nTraining is done. Took 9 minutes.\n", 4, None, "interrupted"),
    "an early stop in other words": (steps(0, 5) + "Validation didn't improve for 40 epochs. Training stops.\n", 4, None, "finished"),
    "a server's job done": (each("job done id: {n}\nnew request", 1, 65), None, None, None),
    "killed in an open line": (steps(0, 5) + "step 5 loss 0.5Killed\n", 5, None, "failed"),
    "Stable Baselines' bar": (" 45% ━━━╺━━━ 90,000/200,000  [ 0:28:18 < 0:30:00 , 407 it/s ]\n", 90000, 200000, None),
    "a bar with a padded rate and no clock": ("  0%|  | 0/90 [?it/s]\n" + each(" 10%|# | {n}/90 [ 3.09s/it]", 1, 7), 7, 90, None),
    "interrupted, and not by Ctrl-C": (steps(0, 5) + "Training interrupted by a bad batch\n", 4, None, None),
    "a sweep's stdout, all in error": ("Trial status: 2 ERROR\n│ Trial name   status │\nNumber of errored trials: 2\n│ Trial name   # failures │\n", None, None, "failed"),
    "a sweep's stdout, one in error": ("Trial status: 1 TERMINATED | 1 ERROR\n│ Trial name   status │\nNumber of errored trials: 1\n", None, None, "finished"),
    "an older sweep's report": ("Number of trials: 2/9 (2 ERROR)\n| Trial name | status | loc |\nNumber of errored trials: 2\n", None, None, None),
    "verl's SFT of one epoch": ("".join(bar("Epoch 1/1", n, 90, 1, "") + f"step:{n + 1} - train/loss:1.3\n" for n in range(9)), 9, 90, None),
    "a bar of epochs beside lines of steps": ("".join(bar("", n, 90, 9, "") + "\n" + each("iteration {n} : loss : 0.9", 8 * n + 1, 8 * n + 8) for n in range(4)), 32, None, None),
    "a bar that is drawn only as it closes": (each("(step={n}00) Train Loss: 1.3", 1, 4) + bar("", 412, 900, 2, ""), 412, 900, None),
    "a loss at every fifth count": ("".join(f"Generator loop step:{n}\n" + f"Generator loop step:{n}, Loss:0.1\n" * (n % 5 == 0) for n in range(1, 19)), 18, None, None),
    "Keras's ETA": (each("Epoch {n}/30\n50/50 [=====] - ETA: 0s - loss: 0.7", 1, 4), 50, 50, None),
    "each epoch's last batch": (each("Epoch {n}/30\nbatch 50/50 loss: 0.7", 1, 4), 50, 50, None),
    "a loss at every fifth batch, and epochs": (each("".join(f"batch {n}/20\n" + f"step {n}/20 loss 0.5\n" * (n % 5 == 0) for n in range(1, 21)) + "epoch {n} loss 0.4", 1, 2) + each("batch {n}/20", 1, 4) + "step 4/20 loss 0.5\n" + each("batch {n}/20", 5, 7), 7, 20, None),
    "a table that rounds its step": ("| step | 500 |\n| step | 1e+03 |\n| step     | 1.35e+04 |\n", 13500, None, None),
    "Keras evaluates after its epochs": (each("Epoch {n}/9\n50/50 [=====] - 1s 9ms/step - loss: 0.5", 1, 3) + "7/7 [=====] - 1s 9ms/step - loss: 0.6\n", 50, 50, None),
    "Keras trains a second model": (each("Epoch {n}/3\n50/50 [=====] - 1s 9ms/step - loss: 0.5", 1, 3) + "Epoch 1/3\n7/7 [=====] - 1s 9ms/step - loss: 0.6\n", 7, 7, None),
    "a limit that was reached": (steps(0, 5) + "reached maximum number of epochs!\n", 4, None, "finished"),
    "a sweep's Ctrl-C": (steps(0, 5) + "wandb: Ctrl + C detected. Stopping sweep.\n" + trace("Exception", "train"), 4, None, "interrupted"),
    "a title that ends in a loss": (bars("Guide Loss 0.5", 5, 20) + bar("Guide Loss N/A", 9, 20, 1, ""), 9, 20, None),
    "a checkpoint's epoch": ("Epoch 90/90\nLoading labels\n", 90, 90, None),
    "losses for hours after a bar": (bar("", 31, 900, 1, "") + "\n" + each("[2026-01-02 1{n}:00:00] flushed\n{{'loss': 0.{n}, 'epoch': 0.{n}}}", 1, 4), 40, 100, None),
    "losses of seconds after a bar": (bar("", 31, 900, 1, "") + "\n" + each("[2026-01-02 10:00:0{n}] flushed\n{{'loss': 0.{n}, 'epoch': 0.{n}}}", 1, 4), 31, 900, None),
    "verl beside a warm-up's count": ("".join(f"warmup: step={n + 1}/10\n" * 9 + f"step:{n} - a/b:1\n" for n in range(5)), 4, None, None),
    "detectron2 is cut short": (steps(0, 5) + "d2.engine.hooks INFO: Total training time: 0:00:05 (0:00:00 on hooks)\n", 4, None, None),
    "detectron2 finishes": (steps(0, 5) + "INFO: Saving checkpoint to ./out/model_final.pth\nINFO: Total training time: 0:00:05 (0:00:00 on hooks)\n", 4, None, "finished"),
    "detectron2 fails": (steps(0, 5) + "d2.engine.train_loop ERROR: Exception during training:\n" + trace("KeyError: 'y'", "train") + chatter(4), 4, None, "failed"),
    "one epoch, named twice": ("**** EPOCH 90 ****\nNum Epochs = 90\nEpoch 90/90\nLoading labels\n", 90, 90, None),
}  # fmt: skip


@pytest.mark.parametrize("name", LOGS)
def test_the_step_and_the_ending(name):
    text, step, total, ending = LOGS[name]
    track = follow(None, text, 0)
    progress, facts = progress_of(track, 0), facts_of(track, 0)
    assert (progress[:2] if progress else (None, None), facts.ending) == ((step, total), ending)
    assert facts.earlier_runs == ()


def test_a_usage_message_after_steps_is_another_runs():
    track = follow(None, steps(0, 5) + "Training finished.\n" + USAGE, 0)
    assert progress_of(track, 0) is None
    assert facts_of(track, 0)[:2] == ("failed", ("finished",))


@pytest.mark.parametrize("total", [9, 300])
def test_a_bar_with_no_title_that_starts_again_is_one_epochs(total):
    epochs = "".join(bars("", total, total) + f"Epoch {n} | Ave Loss: 4.9\n" for n in (1, 2, 3))
    progress = progress_of(follow(None, epochs + bars("", total - 4, total), 0), 0)
    assert (progress.step, progress.epoch) == (total - 4, 4)


def test_earlier_runs_are_counted_once_as_the_log_grows():
    runs = [
        steps(0, 9) + CRASH,
        steps(0, 9),
        steps(0, 9) + "Training finished.\n",
        chatter(3),
        steps(0, 4),
    ]
    track, text = None, ""
    for now, run in enumerate(runs):
        text += run if run is runs[-1] else "nohup: ignoring input\n" + run
        track = follow(track, text, now)
    for seen in (track, follow(None, text, 0)):
        assert facts_of(seen, 9)[:2] == (None, ("failed", "unknown", "finished"))
        assert progress_of(seen, 9).step == 3


@pytest.mark.parametrize(
    "said",
    [
        "Cannot find primary config 'a'. Check that it's in your config search path.\nSet the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n",
        '  File "train.py", line 9\n    a b\n      ^\nSyntaxError: invalid syntax\n',
        "python: can't open file 'a.py': [Errno 2] No such file or directory\n",
    ],
)
def test_a_script_that_cannot_start_after_steps_is_another_run(said):
    track = follow(None, steps(0, 5) + trace("KeyboardInterrupt") + said, 0)
    assert progress_of(track, 0) is None
    assert facts_of(track, 0)[:2] == ("failed", ("interrupted",))


def test_a_librarys_own_cancellation_and_time_out_are_no_cause():
    chain = [
        "asyncio.exceptions.CancelledError\n",
        trace("TimeoutError: Timed out waiting for response", "wandb/mailbox.py:wait"),
        trace("wandb.CommError: Run initialization has timed out", "main", "wandb/init.py:init"),
    ]
    cause = cause_in(worker(5, DURING.join(chain)))
    assert (cause.line[:15], cause.followers) == ("wandb.CommError", None)


def test_a_message_that_was_cut_off_from_its_class_is_another_ranks_too():
    text = trace("ValueError") + trace("ValueError: no such model") + child_failed(1)
    assert failure_in(text).line == "ValueError: no such model"


def test_a_model_that_loads_after_ctrl_c_is_another_run():
    text = steps(0, 5) + trace("KeyboardInterrupt") + bars("Loading checkpoint shards", 2, 4)
    assert facts_of(follow(None, text, 0), 0)[:2] == (None, ("interrupted",))


def test_lightning_resets_its_bar_before_it_names_the_next_epoch():
    drawn = [("Epoch 8", 8), ("Epoch 8", 9), ("Epoch 8", 0), ("Epoch 9", 1), ("Epoch 9", 9)]
    track = follow(None, "".join(bar(title, n, 9, 1, ", loss=0.5") for title, n in drawn), 0)
    assert (progress_of(track, 0).epoch, facts_of(track, 0).ending) == (9, None)


@pytest.mark.parametrize(
    ("title", "doing"),
    [("Truncating eval dataset", "bar"), ("Evaluating on the test dataset", "evaluation")],
)
def test_preparing_the_data_of_an_evaluation_is_none(title, doing):
    assert facts_of(follow(None, bars(title, 2, 9), 0), 0).activity == doing


def test_batches_each_epoch_are_no_epoch():
    text = "  Num batches each epoch = 702669\n" + bars("Steps", 5, 90)
    assert progress_of(follow(None, text, 0), 0).epoch is None


@pytest.mark.parametrize(("ranks", "others"), [((0,), None), ((0, 1), 1)])
def test_an_error_printed_with_and_without_its_rank_is_one_ranks(ranks, others):
    assert failure_in(CRASH + "".join(rank(n, CRASH) for n in ranks)).same_error == others


def test_a_rank_of_xgboost_that_lost_its_peer_is_no_cause():
    lost = (
        "xgboost.core.XGBoostError: [03:47:37] /src/collective/result.cc:83: Ring allreduce failed."
    )
    own = "xgboost.core.XGBoostError: [03:47:37] /src/data/data.cc:568: Label contains NaN"
    assert cause_in(worker(5, trace(lost)) + worker(6, trace(own))).pid == 6


def test_a_restarts_error_may_follow_the_dead_workers_last_step():
    retry = worker(
        3, "[FailurePolicy] RETRY\nray.train.WorkerGroupError: failed due to worker errors:\n"
    )
    late = worker(5, steps(7, 8)) + worker(6, trace("OSError: truncated", "loop"))
    text = worker(5, steps(0, 7)) + retry + late + worker(7, steps(0, 3))
    assert facts_of(follow(None, text, 0), 0).restarts.cause.line == "OSError: truncated"


def test_a_nodes_death_explains_a_sweep_whose_trials_have_no_error():
    ended = trace("ray.tune.error.TuneError: ('Trials did not complete', [a_0])")
    assert failure_in(NODE_DEAD + ended).kind == "node"
    assert failure_in(NODE_DEAD + task_error(5, OOM) + ended).kind == "gpu_memory"


def test_a_trials_pace_is_not_its_mean_since_the_start():
    rows = "".join(f"| a_0 | RUNNING | {n} | {70000 + 40 * n} |\n" for n in range(11, 19))
    text = "| Trial name | status | iter | total time (s) |\n" + rows
    assert progress_of(follow(None, text, 0), 0).step_s == 40


@pytest.mark.parametrize("word", ["evaluating", "compiling"])
def test_a_word_in_a_models_answer_is_no_pause(word):
    def doing(line):
        return facts_of(follow(None, steps(0, 5) + line, 0), 0).activity

    assert doing(f"INFO: now {word} it") and not doing(f"To solve this, we start by {word} each")


def test_flower_begins_another_run():
    text = each("[ROUND {n}]", 1, 5) + "Run finished 5 round(s) in 9s\n"
    text += "Starting Flower simulation, config: num_rounds=5\n[ROUND 1]\n"
    assert facts_of(follow(None, text, 0), 0)[:2] == (None, ("finished",))


def test_verl_begins_another_run():
    text = verl(1) + "'Final validation metrics: None'\nray init kwargs: {'num_cpus': None}\n"
    assert facts_of(follow(None, text, 0), 0)[:2] == (None, ("finished",))


@pytest.mark.parametrize(
    "text",
    [
        "Epoch 2\n" + each("loss: 2.1  [ {n}400/60000]", 1, 4),
        "".join(f"Train Epoch: 2 [{n}400/60000 ({2 * n}%)]\tLoss: 0.3\n" for n in range(1, 5)),
    ],
)
def test_samples_are_not_called_steps(text):
    progress = progress_of(follow(None, "Epoch 1\nEpoch 1/5\n" + text, 0), 0)
    assert (progress.unit, progress.step, progress.total_steps) == ("sample", 4400, 60000)


@pytest.mark.parametrize(
    ("epoch", "percent"), [("2.35", 35), ("2.5", 50), ("'2.0312'", 3), ("'2'", 0)]
)
def test_transformers_without_its_bar_counts_the_percent_of_an_epoch(epoch, percent):
    out = follow(None, f"{{'loss': 0.7, 'epoch': 1.9}}\n{{'loss': 0.5, 'epoch': {epoch}}}\n", 0)
    progress = progress_of(out, 0)
    assert (progress.unit, progress.epoch, progress.step) == ("percent", 2, percent)
    assert progress.metrics == {"loss": 0.5}
    assert progress_of_all([out, follow(None, bars("", 7, 90), 0)], 0)[:2] == (7, 90)


def test_each_loss_within_a_percent_dates_a_step():
    track, text = None, ""
    for now in range(0, 100, 10):
        text += f"{{'loss': {9 - now / 100}, 'epoch': {0.5 + now // 30 / 100:.2f}}}\n"
        track = follow(track, text, now)
        assert progress_of(track, now).quiet_s == 0
    assert progress_of(track, 90).step_s == 30
    assert progress_of(follow(track, text + "other\n", 120), 120).quiet_s == 30


def test_flower_dies_of_the_error_before_its_notice():
    text = task_error(5, "TypeError: caught") + trace("KeyError: 'y'", "fit")
    assert failure_in(text + "ERROR : Your simulation crashed :(.\n").line == "KeyError: 'y'"


def test_a_library_is_known_by_a_path_with_backslashes():
    text = CRASH.replace(
        "KeyError", '  File "C:\\env\\site-packages\\a.py", line 1, in f\nKeyError'
    )
    assert failure_in(text).frame == failure_in(CRASH).frame


def test_a_count_is_its_epochs_though_the_middle_of_the_log_is_skipped():
    text = each("Epoch [1/70][{n}0/2860] loss: 0.5", 1, 3)
    progress = progress_of(follow(None, text + text.replace("[1/70][", "[30/70][24"), 0), 0)
    assert (progress.step, progress.epoch, progress.total_epochs) == (2430, 30, 70)


def test_first_lines_that_every_rank_prints_begin_another_run():
    opening = "a.py:9: UserWarning: apex is missing\n" * 4
    track = follow(None, opening + steps(0, 5) + CRASH + opening, 0)
    assert facts_of(track, 0)[:2] == (None, ("failed",))


def test_a_thread_that_is_left_at_exit_is_no_cause():
    text = "terminate called without an active exception\nProcess Process-1:\n"
    assert failure_in(text + trace("KeyError: 'y'", "fit")).line == "KeyError: 'y'"


def test_a_cancelled_call_to_vllm_points_to_the_npus_memory():
    said = "aclrtMallocPhysical failed with acl error code: 207001(OOM: Out of Memory)"
    text = worker(5, f"terminate called after throwing an instance of 'a'\n  what():  {said}\n")
    text += task_error(6, "Exception: Call to collective_rpc method failed: cancelled")
    assert failure_in(text)[:2] == (said, "gpu_memory")


def test_a_flag_is_no_pause():
    assert not facts_of(follow(None, steps(0, 5) + "Validation: validating=False\n", 0), 0).activity


def test_a_workers_line_may_stand_on_the_end_of_anothers():
    text = "(A pid=6) ENTER\x1b[36m(A pid=5)\x1b[0m terminate called after throwing an instance\n"
    assert failure_in(text + "(A pid=5)   what():  no room\n").line == "no room"


def test_a_traceback_that_is_cut_off_still_gives_its_place():
    cause = failure_in(CRASH.partition("KeyError")[0])
    assert "cut off" in cause.line and cause.frame == failure_in(CRASH).frame
    assert failure_in(CRASH + CRASH.partition("KeyError")[0]).line == "KeyError: 'y'"


def test_a_model_is_loaded_again_after_a_kill():
    text = (
        steps(0, 5) + "run.sh: line 2: 81 Killed     python a.py\n" + bars("Loading shards", 4, 4)
    )
    assert facts_of(follow(None, text, 0), 0)[:2] == (None, ("failed",))


def test_ranks_that_torchrun_starts_again_load_their_model_in_the_same_run():
    failed = "api.py:874] failed (exitcode: 1) local_rank: 0 (pid: 9) of binary: python\n"
    text = steps(0, 5) + CRASH + failed + bars("Loading shards", 4, 4) + steps(0, 3)
    facts = facts_of(follow(None, text, 0), 0)
    assert (facts.earlier_runs, facts.restarts.times) == ((), 1)


BANNER = "Seed set to 42\n" * 2 + "Reading the samples\n" + chatter(9)
TRIAL = "Failure # {} (occurred at 2026-01-02_10-00-00)\n"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (bars("", 5, 90) + CRASH_AT_EXIT, bars("", 3, 90)),
        (BANNER + CRASH_AT_EXIT, BANNER),
        (TRIAL.format(1) + trace("KeyError: 'y'", "fit"), TRIAL.format(2)),
    ],
    ids=["a bar starts anew", "first lines that two processes print", "a trial's failures"],
)
def test_the_last_runs_error_is_the_cause_and_the_one_before_is_kept(first, second):
    text = first + second + trace(OOM, "runpy.py:_run_module_as_main")
    facts = facts_of(follow(None, text, 0), 0)
    assert "out of memory" in failure_in(text).line
    assert (facts.earlier_runs, facts.earlier_error) == (("failed",), "KeyError: 'y'")


def test_transformers_summary_ends_its_evaluation():
    text = steps(0, 5) + "***** Running Evaluation *****\n"
    assert facts_of(follow(None, text, 0), 0).activity == "evaluation"
    text += "{'eval_loss': 4.1, 'eval_runtime': 336.3, 'epoch': 1.4}\n"
    assert facts_of(follow(None, text, 0), 0).activity is None


def test_a_librarys_path_may_be_wrapped_in_richs_box():
    text = "╭── Traceback (most recent call last) ──╮\n│ /srv/train.py:9 in <module>     │\n"
    text += "│ /env/site-packages/torch/serializatio │\n│ n.py:187 in load    │\n╰──╯\n"
    assert failure_in(text + "KeyError: 'y'\n").frame == "<module> (train.py:9)"


def test_a_launcher_that_quotes_its_workers_log_is_no_cause():
    text = trace("RuntimeError:\n### The last 1000 lines of train.log ###") + "# Started\n" + CRASH
    assert failure_in(text).line == "KeyError: 'y'"


@pytest.mark.parametrize(
    ("then", "ending"),
    [(CRASH, "failed"), (trace("KeyboardInterrupt"), "interrupted"), (chatter(200), None)],
)
def test_what_follows_a_refused_program_is_another_run(then, ending):
    assert facts_of(follow(None, USAGE + then, 0), 0)[:2] == (ending, ("failed",))


def test_each_line_within_a_rounded_count_dates_a_step():
    text = "step:4K smpl:2M loss:0.5\nstep:5K smpl:2M loss:0.4\n"
    track = follow(follow(None, text, 0), text + "step:5K smpl:2M loss:0.3\n", 60)
    assert progress_of(track, 61).age_s == 1


def test_a_bar_of_epochs_is_no_other_work():
    text = "".join(bar("train", n, 9, 1) + bar("epochs", 0, 80, 1, ", loss=1") for n in range(5))
    assert facts_of(follow(None, text, 0), 0).activity is None


@pytest.mark.parametrize(
    "tried", ["binascii.Error: Incorrect padding", "UnicodeDecodeError: bad byte"]
)
def test_a_librarys_attempt_at_decoding_is_no_cause(tried):
    said = "ValueError: Expected a path to an existing config"
    text = (
        trace(tried, "accelerate/a.py:load")
        + DURING
        + trace(said, "<module>", "accelerate/a.py:load")
    )
    assert failure_in(text).line == said


@pytest.mark.parametrize(("pid", "cause"), [(7, "a bad setting"), (8, "died unexpectedly")])
def test_an_engines_worker_dies_of_the_error_that_its_own_actor_logged(pid, cause):
    text = worker(
        pid,
        "(Worker pid=20) ERROR "
        + trace("RuntimeError: a bad setting", "vllm/a.py:init").replace(
            "\n", "\n(Worker pid=20) ERROR "
        ),
    )
    text += worker(7, "(EngineCore pid=19) ERROR Worker proc VllmWorker-0 died unexpectedly")
    text += trace("RuntimeError: Engine core initialization failed. See root cause above.")
    assert cause in failure_in(text).line


ECHO = trace(GLOO, "runpy.py:_run_module_as_main")


@pytest.mark.parametrize(
    "text",
    [
        bars("", 5, 90) + CRASH_AT_EXIT + bars("", 3, 90),
        BANNER + steps(0, 9) + CRASH + BANNER + steps(0, 3),
        USAGE + chatter(3) + steps(0, 3),
        USAGE * 3,
        bars("", 5, 90) + CRASH_AT_EXIT + bars("", 3, 90) + ECHO,
    ],
    ids=["a bar", "first lines", "a refusal", "ranks", "a rank that lives on"],
)
def test_a_log_that_is_watched_line_by_line_has_the_same_runs(text):
    track, written = None, ""
    for now, line in enumerate(text.splitlines(keepends=True)):
        written += line
        track = follow(track, written, now)
    whole = follow(None, text, 0).facts
    assert (track.facts[:2], track.facts.earlier_error) == (whole[:2], whole.earlier_error)


@pytest.mark.parametrize("piece", [7, 90])
def test_runs_that_are_alike_and_come_in_pieces_are_counted_once(piece):
    text, track = (START + steps(0, 3) + CRASH) * 6, None
    for now, size in enumerate(range(piece, len(text) + piece, piece)):
        track = follow(track, text[:size], now)
    assert track.facts.earlier_runs == ("failed",) * 5


def test_a_bar_that_is_only_seen_full_takes_each_epochs_number():
    text = each("training epoch {n}/20\ntrain: 100% 391/391 [00:08<00:00, 45.49it/s]", 1, 7)
    progress = progress_of(follow(None, text, 0), 0)
    assert (progress.step, progress.epoch) == (391, 7)


def test_a_count_of_hundreds_of_digits_does_not_overflow():
    assert progress_of(follow(None, f"[step={'1' * 400}/9]\n", 0), 0).step < 10**18


START_UP = "Reading the settings\nBuilding the model\nOpening the data\n"


@pytest.mark.parametrize(("end", "ending"), [("", "unknown"), ("All done.\n", "finished")])
def test_a_run_that_prints_the_same_start_up_is_another(end, ending):
    first = START_UP + steps(0, 40) + end
    track = follow(None, first + START_UP + CRASH, 0)
    assert facts_of(track, 0)[:2] == ("failed", (ending,))
    assert progress_of(track, 0) is None
    assert facts_of(follow(None, first + START_UP + steps(0, 3), 0), 0)[:2] == (None, (ending,))


@pytest.mark.parametrize(
    "text",
    [
        START_UP + steps(0, 9) + START_UP + steps(10, 19),
        "Seed set to 42\n" + (START_UP + steps(0, 9)) * 2,
        START_UP * 2 + steps(0, 9),
        START_UP + steps(0, 9) + "Reading the settings\n" + steps(0, 9),
    ],
    ids=["the count goes on", "a loop over folds", "two ranks", "only one line"],
)
def test_start_up_lines_may_come_again_within_a_run(text):
    assert facts_of(follow(None, text, 0), 0).earlier_runs == ()


def test_a_tail_of_a_ray_jobs_log_has_no_start_up():
    track = follow(None, START_UP + steps(0, 9) + START_UP, 0, is_own=lambda ip, pid: True)
    assert (facts_of(track, 0).earlier_runs, progress_of(track, 0).step) == ((), 8)


@pytest.mark.parametrize(
    ("text", "last"),
    [
        (bars("Validation (fold 2)", 7, 90) + CANCELLED, (7, 90, "validation")),
        (bars("", 20, 20) + "Results saved to a.json\n", (20, 20, None)),
        (bars("Loading checkpoint shards", 3, 9), (3, 9, "loading checkpoint shards")),
        (bars("Loading checkpoint shards", 9, 9), None),
        (bars("Map", 2, 2), None),
        (bars("Scoring", 20, 20) + bars("Scoring", 0, 90), None),
    ],
)
def test_the_last_bar_tells_how_far_a_run_came(text, last):
    assert facts_of(follow(None, text, 0), 0).last_bar == last


def test_a_run_with_other_settings_has_the_same_start_up():
    def start_up(size):
        return f"Reading {size} files\nThe settings are these, {'and so on, ' * 9}{'x' * size}\n"

    track = follow(None, start_up(9) + steps(0, 40) + start_up(12), 0)
    assert (facts_of(track, 0).earlier_runs, progress_of(track, 0)) == (("unknown",), None)


def test_an_endless_bar_after_the_epochs_is_in_none_of_them():
    text = each("epoch: {n}, loss: 0.5", 1, 3) + each("{n}it [{n}:00:00, 3600.00s/it]", 1, 4)
    assert progress_of(follow(None, text, 0), 0).epoch is None


def test_a_shells_error_just_before_a_bad_exit_is_its_cause():
    text = steps(0, 5) + "Training completed\nbash: line 2: --size: command not found\n"
    text += "srun: error: a: task 0: Exited with exit code 127\nsrun: Terminating StepId=7.0\n"
    assert failure_in(text).line == "bash: line 2: --size: command not found"


def test_a_launchers_own_error_is_no_ranks():
    error = trace("RuntimeError: The server socket has failed to listen", "torch/run.py:<module>")
    cause = failure_in(error + child_failed(-6))
    assert (cause.kind, cause.pid) == ("collective", None)


def test_a_launchers_own_error_is_known_by_its_frames():
    summary = "Root Cause (first observed failure):\n  exitcode  : 1 (pid: 77)\n"

    def cause(frame):
        return failure_in(trace("OSError: no such device", frame) + child_failed(1) + summary)

    assert cause("torch/distributed/run.py:<module>").pid is None
    assert cause("vllm/cli.py:<module>").pid == 77


def test_the_words_of_sys_exit_are_quoted_beside_a_bare_exit():
    exited = "srun: error: a: task 0: Exited with exit code 1"
    assert failure_in(f"no data\n{exited}\n").note == f"raytop finds only: {exited}, after: no data"
    assert failure_in(f"{steps(0, 5)}{exited}\n").note == f"raytop finds only: {exited}"


@pytest.mark.parametrize(
    ("order", "last"), [((1, 2, 3, 5, 4), 5), ((1, 2, 3, 1, 2), 2), ((38, 39, 40, 1), 1)]
)
def test_parallel_work_counts_up_to_its_furthest(order, last):
    text = "".join(f"chunk {n}/40 parsed\n" for n in order)
    assert facts_of(follow(None, text, 0), 0).numbered_line == f"chunk {last}/40 parsed"


def test_wandbs_summary_of_an_earlier_training_is_no_count():
    first = bars("", 3, 3) + "wandb: Run summary:\nwandb:   train/global_step 3\n"
    assert facts_of(follow(None, first, 0), 0).numbered_line.endswith("global_step 3")
    assert facts_of(follow(None, first + bars("", 0, 3), 0), 0).numbered_line is None


def test_the_items_of_a_list_are_not_what_a_log_keeps_saying():
    assert facts_of(follow(None, '    "full_attention",\n' * 9, 0), 0).repeated_line is None


@pytest.mark.parametrize(("pid", "runs"), [(8, 0), (9, 1)])
def test_a_run_goes_on_while_its_workers_live(pid, runs):
    settings = "Namespace(batch_size=8, data_dir='a', seed=1)\n"
    text = settings + worker(8, steps(0, 5)) + settings + worker(pid, steps(0, 5))
    assert len(facts_of(follow(None, text, 0), 0).earlier_runs) == runs


def test_a_rule_is_no_last_line():
    assert facts_of(follow(None, "The end of part 1\n" + "#" * 20, 0), 0).last_line.endswith("1")


def test_a_total_of_epochs_comes_only_from_a_count_that_agrees():
    text = "Epoch: [71/79] Loss 1.5\n" + each("Epoch: [9][{n}/704] Loss 0.5", 1, 4)
    assert progress_of(follow(None, text, 0), 0).total_epochs is None
    assert progress_of(follow(None, text.replace("71/", "8/"), 0), 0).total_epochs == 79


def test_an_epochs_line_may_stand_on_a_bar_that_was_cut_short():
    cut = bars("", 20, 40).rstrip() + "\r88%|## | 35/40 [00:35<00:05,  7.37i"
    text = each(cut + "Epoch {n}/3 - Train Loss: 3.5", 1, 3) + bars("", 9, 40)
    assert progress_of(follow(None, text, 0), 0).epoch == 3


def test_a_line_is_quoted_without_what_is_left_of_its_time():
    text = "2026-01-02 10:00:00 - ERROR - the sizes must match\n"
    assert facts_of(follow(None, text, 0), 0).last_line == "ERROR - the sizes must match"
    assert cause_in(text).line == "ERROR - the sizes must match"


def test_a_launchers_word_is_quoted_when_nothing_else_tells_why():
    text = trace(
        "torch.multiprocessing.spawn.ProcessExitedException: process 0 terminated with exit code 1"
    )
    assert cause_in(text) == failure_in(text)
    assert cause_in(text).note.endswith("process 0 terminated with exit code 1")


def test_a_folded_error_counts_by_its_own_line():
    error = trace("KeyError: 'y' [repeated 4x across cluster]", "score")
    text = worker(52, error.replace("last):", "last): [repeated 9x across cluster]")) * 3
    assert facts_of(follow(None, text, 0), 0).repeated_error.times == 12


def test_a_job_that_prints_only_rules_is_not_silent():
    track = follow(follow(None, "Begin\n", 0), "Begin\n" + "=" * 20 + "\n", 60)
    assert facts_of(track, 60).silent_s == 0


def test_an_import_error_is_still_the_cause_of_a_job_that_is_known_to_have_failed():
    text = trace("ImportError: no a", "<module>") + each("setting {n}", 1, 61)
    assert cause_in(text).line == "ImportError: no a"


def test_a_driver_that_finds_no_raylet():
    driver = f"core_worker.cc:9: Failed to register worker 01000000{'f' * 48} to Raylet. IOError\n"
    raylet = "(raylet) The raylet exited immediately because one Ray agent failed. See more.\n"
    assert failure_in(driver).line.startswith("Failed to register worker")
    assert failure_in(raylet + driver).line.endswith("one Ray agent failed")
    assert "raylet.out" in failure_in(driver).advice
    assert failure_in(raylet) is None


def test_the_shells_error_after_a_death_is_not_its_cause():
    error = trace("TimeoutError: no answer", "runpy.py:_run_module_as_main")
    assert failure_in(error + "a.sh: line 9: b=1: command not found\n").line.startswith("Timeout")


def test_a_time_limit_tells_of_an_error_that_the_job_had_not_got_over():
    error = worker(9, trace("KeyError: 'y'", "<module>"))
    cause = failure_in(steps(0, 9) + error + TIME_LIMIT)
    assert cause.note == "it had also logged: KeyError: 'y'"
    assert "that error" in cause.advice
    assert failure_in(error + steps(0, 9) + TIME_LIMIT).note is None


def test_an_error_that_flower_goes_on_after_is_not_blamed_for_a_time_limit():
    error = trace("KeyError: 'y'", "fit") + DURING + trace("flwr.client.client_app.ClientAppException: a", "run")  # fmt: skip
    cause = failure_in(steps(0, 9) + error + TIME_LIMIT)
    assert (cause.note, cause.advice) == ("it had also logged: KeyError: 'y'", None)


def test_a_loss_that_is_printed_ahead_of_its_step_is_not_the_last_steps():
    text = "step 1 loss 0.5\n" + each("loss: nan\nstep {n} loss nan", 2, 7)
    assert progress_of(follow(None, text, 0), 0).diverged_step == 2


@pytest.mark.parametrize(("after", "is_closed"), [("", True), ("Building the index\n", False)])
def test_a_summary_closes_a_log_whatever_its_rows_say(after, is_closed):
    text = each("Epoch {n} | Reward=0.5", 1, 7) + "=== Summary ===\nCompile latency: 0.02s\n"
    assert facts_of(follow(None, text + after, 0), 0).looks_finished == is_closed


def test_an_error_of_ray_job_is_not_its_jobs():
    follower = trace("OSError: a", "/bin/ray:<module>", "ray/dashboard/modules/job/cli.py:_tail_logs")  # fmt: skip
    facts = facts_of(follow(None, steps(0, 5) + follower, 0), 0)
    assert facts.ending is None
    assert facts.last_error.line == "`ray job` failed as it followed the job's log: OSError: a"


def test_settings_that_are_listed_again_after_steps_begin_another_run():
    settings = "Namespace(batch_size=8, data_dir='a', seed=1)\n"
    track = follow(None, "It was first run by hand\n" + (settings + steps(0, 5)) * 2, 0)
    assert facts_of(track, 0).earlier_runs == ("unknown",)
    assert facts_of(follow(None, settings * 2 + steps(0, 5), 0), 0).earlier_runs == ()
    evaluated = steps(0, 5) + settings + steps(5, 9) + settings + CRASH
    assert facts_of(follow(None, evaluated, 0), 0).earlier_runs == ()


def test_wandbs_summary_gives_its_finest_count():
    text = "wandb: Run summary:\nwandb: train/step 1480\nwandb: val/epoch 1.0\n"
    assert facts_of(follow(None, text, 0), 0).numbered_line.endswith("1480")


def test_an_error_from_before_a_fresh_start_is_not_the_last():
    error = task_error(9, "KeyError: 'y'").partition("RuntimeError): ")[2]
    assert facts_of(follow(None, error + chatter(5), 0), 0).last_error.line == "KeyError: 'y'"
    text = error + "== restarting training ==\n" + chatter(5)
    assert facts_of(follow(None, text, 0), 0).last_error is None


def test_a_dead_worker_ends_no_run():
    retry = "Will resubmit task after a delay\n"
    text = retry + "A worker died or was killed while executing a task\n" + retry + CRASH
    assert facts_of(follow(None, text, 0), 0).earlier_runs == ()


@pytest.mark.parametrize(("work", "runs"), [(bars("", 2, 2), 0), (steps(0, 5), 1)])
def test_rays_start_after_a_chore_begins_no_run(work, runs):
    text = work + "Done!\nINFO worker.py:2 -- Connected to Ray cluster.\n" + steps(0, 5)
    assert len(facts_of(follow(None, text, 0), 0).earlier_runs) == runs


def test_a_build_is_not_what_a_log_counts():
    text = each("[{n}/5] /usr/local/cuda/bin/nvcc -c a.cu", 1, 5)
    assert facts_of(follow(None, text, 0), 0).numbered_line is None


def test_a_launchers_error_with_steps_after_it_was_another_launchs():
    error = trace("OSError: Address already in use", "torch/distributed/run.py:main")
    assert facts_of(follow(None, steps(0, 5) + error + steps(5, 9), 0), 0).last_error is None


@pytest.mark.parametrize(
    "line",
    [
        "Checkpoint successfully created at: Checkpoint(filesystem=local, path=/a/checkpoint_000009)",
        "wandb: Adding directory to artifact (/a/checkpoint_000009)... Done. 0.0s",
    ],
)
def test_rays_checkpoints_tell_how_far_a_job_came(line):
    assert facts_of(follow(None, worker(9, line), 0), 0).last_checkpoint == "checkpoint_000009"


def test_deits_announcement_gives_the_epochs():
    text = "Start training for 200 epochs\n" + each("Epoch: [5] [{n}/90] loss: 0.5", 1, 4)
    assert progress_of(follow(None, text, 0), 0).total_epochs == 200


def test_a_bar_that_follows_all_the_epochs_is_in_none():
    text = each("epoch {n}: loss 0.5", 0, 20) + "".join(bar("", n, 900, 9, "") for n in range(200))
    progress = progress_of(follow(None, text, 0), 0)
    assert (progress.step, progress.epoch) == (199, None)


def test_tensorflows_root_error_is_quoted():
    text = trace("tensorflow.NotFoundError: 2 root error(s) found.\n  (0) Not found: a.jpg")
    assert cause_in(text).line.endswith("(0) Not found: a.jpg")


@pytest.mark.parametrize(
    ("name", "is_shell"),
    [
        ("-bash", True),
        ("/bin/sh: 1", True),
        ("run.sh: 4", True),
        ("Finish", False),
        ("hash", False),
    ],
)
def test_not_every_word_that_ends_in_sh_is_a_shell(name, is_shell):
    assert (failure_in(f"{name}: a: not found\n") is not None) == is_shell


def test_the_error_of_an_excepthook_hides_no_cause():
    hooks = "Error in sys.excepthook:\n" + trace("ValueError: a broken hook", "hook.py:handle")
    cause = failure_in(f"{hooks}\nOriginal exception was:\n{CRASH}")
    assert cause.line == "KeyError: 'y'"


def test_a_script_that_the_shell_cannot_parse_has_failed():
    error = "run.sh: line 1: syntax error near unexpected token `newline'"
    cause = failure_in(f"{error}\nrun.sh: line 1: `a> '\n{chatter(20)}Exited with exit code 2.\n")
    assert (cause.line, cause.kind) == (error, "environment")
    assert failure_in(f"{error}\n{steps(0, 9)}") is None


@pytest.mark.parametrize(
    ("text", "epoch"),
    [
        ("".join(bars("Train", 9, 9) + f"Epoch {n}/9\n" for n in (1, 2)), 3),
        ("".join(f"Epoch {n}/9\n" + bars("Train", 9, 9) for n in (1, 2)), 3),
        ("".join(f"Epoch {n}/9\n" + bars("Train", 9, 9) * 2 for n in (1, 2)) + "Epoch 3/9\n" + bars("Train", 9, 9), 3),
    ],
    ids=["named at its end", "its line is in a buffer", "two bars an epoch"],
)  # fmt: skip
def test_the_epoch_of_a_bar_that_has_begun_again(text, epoch):
    progress = progress_of(follow(None, text + bars("Train", 4, 9), 0), 0)
    assert (progress.step, progress.epoch) == (4, epoch)


@pytest.mark.parametrize("frame", ["/a/b.py:9 train  *", 'File "/a/b.py", line 9, in train  *'])
def test_tensorflows_error_in_user_code_is_the_one_that_it_quotes(frame):
    text = trace("ValueError: in user code:") + f"\n    {frame}\n        f()\n" * 9
    assert failure_in(text + "\n    ValueError: bad shape\n").line == "ValueError: bad shape"


def test_a_pool_whose_process_died_is_no_cause_beside_slurms_word_of_memory():
    died = trace("RuntimeError: One of the subprocesses has abruptly died during map operation.")
    killed = "slurmstepd: error: Detected 4 oom_kill events in StepId=7.batch.\n"
    assert failure_in(died + killed).kind == "host_memory"


def test_a_notebooks_error_is_its_cells():
    log = trace("nbclient.exceptions.CellExecutionError: Error executing the following cell:")
    log += each("x = f({n})", 1, 9) + "KeyError      Traceback (most recent call last)\n"
    log += "Input In [3], in <cell line: 1>()\n---> 13 x = d['y']\nKeyError: 'y'\n"
    assert cause_in(WANDB_SUCCESS + log).line == "KeyError: 'y'"


def test_a_banners_epoch_gives_way_to_later_ones():
    banner = "starting with epoch 0 / 40\n"
    log = "".join(f"Epoch{n} | Iter1 |\n" + bar("", n + 1, 40, 9, ", loss=0.5") for n in range(4))
    assert read(banner + log).epoch is None
    assert read(banner + bars("", 4, 40, ", loss=0.5")).epoch == 0


def test_an_epochs_loss_is_that_of_its_longest_bar():
    epoch = bars("", 90, 90) + bars("", 20, 20) + "Epoch: {n}, Train loss: 0.6"
    assert read(each(epoch, 1, 3)).total_steps == 90


def test_a_bar_that_runs_on_through_the_steps_is_no_pause():
    log = "".join(
        each("iter {n}: loss 0.9", 8 * n, 8 * n + 7) + bar("", n, 90, 9, "") + "\n"
        for n in range(5)
    )
    assert read(log).activity is None
    assert read(steps(0, 40) + bars("", 4, 90)).activity == "bar"


def test_an_epoch_expires_when_the_steps_go_round_and_round_without_another():
    batches = each("batch {n}/9 loss 0.5", 1, 9)
    named = each("Epoch {n}/50\n" + batches * 2, 1, 3)
    assert read(named).epoch == 3
    assert read(named + batches * 2).epoch is None


def test_a_bar_of_images_counts_samples():
    assert read("Epoch 1/9:  5%|# | 50/900 [00:09<02:00, 5.5img/s]\n").unit == "sample"


def test_a_job_that_outlived_its_crash_is_said_to_have_run_out_of_time():
    crash = "terminate called after throwing an instance of 'x'\n  what():  bad state\n"
    assert "time limit" in failure_in(crash + TIME_LIMIT).note
    assert failure_in(crash).note is None


def test_an_ides_exit_code_of_minus_one_names_no_signal():
    cause = failure_in(steps(0, 5) + "Process finished with exit code -1\n")
    assert (cause.line, cause.kind) == (None, None)


def test_trials_with_epochs_of_different_lengths_are_not_evaluating():
    keras = "{}/{} [=====] - 1s 9ms/step - loss: 0.5\n".format
    log = worker(8, "Epoch 1/9\n" + keras(1, 50)) + worker(9, "Epoch 1/9\n" + keras(1, 20))
    assert read(log + worker(8, keras(2, 50))).activity is None
    assert read(log + worker(8, keras(2, 7))).activity == "evaluation"


def test_a_bar_with_another_title_gets_no_total():
    log = (
        bars("Training A", 3, 3)
        + "Training B: 50it [09:00, 1.00it/s]\nTraining B: 51it [09:01, 1.00it/s]\n"
    )
    assert facts_of(follow(None, log, 0.0), 0.0).last_bar is None


def test_a_run_may_begin_on_the_end_of_a_keras_bar():
    start = each("2026-01-02 10:00:0{n}.5: I gpu.cc:9] Found the device {n}", 0, 0)
    start += "name: Tesla P100 major: 6\nUsing TensorFlow backend.\n"
    keras = each(" {n}/247 [==>....] - ETA: 11:29 - loss: 4.1850", 1, 9).rstrip()
    assert read(start + keras + start + CRASH) is None


def test_a_bar_whose_title_rises_with_its_count_counts_epochs():
    progress = read("".join(bar(f"Epoch {n + 1}", n, 50, 9) for n in range(9)))
    assert (progress.unit, progress.step, progress.epoch) == ("epoch", 8, None)
    progress = read("".join(bars(f"Epoch {n}", 4, 4) for n in range(9)))
    assert (progress.unit, progress.step, progress.epoch) == ("step", 4, 8)


def test_mmcvs_bar_is_an_evaluation():
    bar = "[>>>>    ] 435/977, 0.7 task/s, elapsed: 620s, ETA:   772s\n"
    progress = read(steps(0, 9) + "Saving checkpoint at 6 epochs\n" + bar)
    assert (progress.step, progress.activity, progress.activity_done) == (8, "evaluation", 435)


def test_a_requeued_job_may_print_only_the_state_of_its_gpus():
    log = steps(0, 9) + TIME_LIMIT + GPU_REPORT
    assert facts_of(follow(None, log, 0), 0)[:2] == ("time_limit", ())
    log = log.replace("TIME LIMIT", "PREEMPTION")
    assert facts_of(follow(None, log, 0), 0)[:2] == (None, ("preempted",))


@pytest.mark.parametrize(("end", "ending"), [(CANCELLED.replace("JOB", "STEP"), "cancelled"), (trace(GLOO), "failed")])  # fmt: skip
def test_a_second_launch_may_end_in_an_error_that_only_follows(end, ending):
    facts = facts_of(follow(None, START + BANNER + CRASH + START + BANNER + end, 0), 0)
    assert (facts.ending, facts.earlier_runs) == (ending, ("failed",))


def test_a_kill_for_memory_after_the_scripts_last_report_is_no_run():
    log = GPU_REPORT + steps(0, 9) + CRASH + GPU_REPORT
    log += "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.batch\n"
    assert facts_of(follow(None, log, 0), 0)[:2] == ("failed", ())


@pytest.mark.parametrize(("form", "epoch"), [("{steps}epoch: {n}\n", 3), ("epoch: {n}\n{steps}", 2)])  # fmt: skip
def test_an_epoch_may_be_named_after_steps_that_have_no_total(form, epoch):
    text = "".join(form.format(n=n, steps=each("step: {n}, loss 0.5", 0, 9)) for n in range(3))
    more = each("step: {n}, loss 0.5", 0, 4) if form.startswith("{") else ""
    assert progress_of(follow(None, text + more, 0), 0).epoch == epoch


def test_a_bar_that_is_half_written_is_no_other_work():
    text = bars("", 7, 70, ", loss=0.5").rstrip() + bar("", 7, 70, 1)[:-9]
    progress = progress_of(follow(None, text, 0), 0)
    assert (progress.step, progress.activity) == (7, None)


@pytest.mark.parametrize(("what", "doing"), [("native metrics", None), ("to out/5", "checkpoint")])
def test_results_are_no_checkpoint(what, doing):
    assert facts_of(follow(None, f"{steps(0, 5)}INFO:root:saving {what}\n", 0), 0).activity == doing


def test_a_chore_that_was_done_before_a_crash_is_no_training():
    assert failure_in(bars("", 1, 1) + "Done!\n" + CRASH).note is None


@pytest.mark.parametrize("has_given_up", [True, False])
def test_an_engine_that_gave_up_did_not_catch_its_workers_error(has_given_up):
    gives_up = trace("Exception: WorkerProc initialization failed.", "vllm/core.py:run")
    text = worker(8, trace(OOM, "vllm/gpu.py:load")) + worker(7, gives_up) * has_given_up
    assert (cause_in(text).note is None) == has_given_up


@pytest.mark.parametrize(("when", "step"), [("03 12:00", None), ("02 10:10", 9)])
def test_a_logger_that_appends_its_first_line_much_later_begins_another_run(when, step):
    lap = "2026-01-02 10:00:00 Loaded the encoder\n" + each("2026-01-02 10:0{n}:00 Epoch {n}: loss 0.5", 1, 9)  # fmt: skip
    progress = progress_of(follow(None, f"{lap}2026-01-{when}:00 Loaded the encoder\n", 0), 0)
    assert (progress and progress.step) == step


def test_a_traceback_that_is_cut_off_after_a_raise_quotes_it():
    text = CRASH.rpartition("    step")[0] + "    raise Stopped('it has exited')\n"
    assert failure_in(text).line.endswith("garbled, after: raise Stopped('it has exited')")


def test_a_bar_may_close_after_the_last_of_many_says_that_it_is_done():
    text = (bars("", 40, 40, ", loss=0.5") + "Training finished\n") * 2 + bars("", 39, 40, ", loss=0.5")  # fmt: skip
    assert facts_of(follow(None, text + "Training finished\n" + bar("", 40, 40, 1, ", loss=0.5"), 0), 0).looks_finished  # fmt: skip


def test_the_source_line_of_a_warning_is_not_what_a_log_keeps_saying():
    text = "a.py:9: FutureWarning: this will go\n  warnings.warn(\n" * 4
    assert facts_of(follow(None, text, 0), 0).repeated_line.line.endswith("this will go")


def test_a_retry_that_finds_its_name_taken_is_not_the_cause():
    taken = "RaySystemError: Failed to create placement group 'a' because name 'b' already exists."
    died = "(raylet) A worker died or was killed while executing a task. Worker PID: 5\n"
    assert "died" in failure_in(steps(0, 9) + died + task_error(6, taken)).line
    assert "still holds that name" in failure_in(task_error(6, taken)).advice


def test_a_run_that_has_only_joined_ray_is_not_over():
    text = START + steps(0, 5) + "Trial status: 1 TERMINATED\n" + START + "wandb: View run at a\n"
    facts = facts_of(follow(None, text, 0), 0)
    assert (facts.ending, facts.earlier_runs) == (None, ("finished",))


def test_a_step_that_could_not_start_is_not_the_cause_of_a_later_ones_death():
    unstarted = "slurmstepd: error: execve(): source: No such file or directory\n"
    exited = "srun: error: a: task 0: Exited with exit code 2\n"
    assert "execve" in failure_in(unstarted + exited + chatter(3) + "Job done\n").line
    assert failure_in(unstarted + exited + steps(0, 9)) is None
    assert failure_in(unstarted + exited + chatter(9) + CRASH + exited).line == "KeyError: 'y'"


def test_a_run_that_got_past_the_last_ones_error_has_its_own_ending():
    refused = "a.py: error: the following arguments are required: --out\n"
    text = "Starting\n" + refused + "Reading the settings\n" + bars("Map", 9, 90) + "Terminated\n"
    facts = facts_of(follow(None, text, 0), 0)
    assert (facts.ending, facts.earlier_runs) == ("cancelled", ("failed",))
