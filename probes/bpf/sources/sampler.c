/* Clock samples. These programs run in an interrupt, so nothing preempts them. */

int on_sample(void *ctx)
{
    u32 pid = visible_pid(bpf_get_current_task());
    u32 *followed_as = followed.lookup(&pid);
    u32 number = followed_as ? *followed_as : 0;
    struct process *process = processes.lookup(&number);
    if (!process)
        return 0;
    struct thread *thread = thread_with_key(bpf_get_current_pid_tgid() | SAMPLER_KEY, number);
    if (!thread) {
        count(COUNT_SAMPLES);
        return 0;
    }
    /* The interrupt may have come during a system call. These are the registers in user space either way. */
    struct pt_regs *regs = &thread->registers;
    read_kernel(regs, sizeof(*regs), (void *)bpf_task_pt_regs(bpf_get_current_task_btf()));
    thread->event.kind = EVENT_SAMPLE_CLOCK;
    thread->event.process = number;
    thread->event.tid = thread->tid;
    capture_stack(ctx, process, thread, regs, COUNT_SAMPLES, true, true);
    return 0;
}

int sample_unwind(void *ctx)
{
    run_stage(ctx, STAGE_UNWIND, true);
    return 0;
}

int sample_codes(void *ctx)
{
    run_stage(ctx, STAGE_CODES, true);
    return 0;
}
