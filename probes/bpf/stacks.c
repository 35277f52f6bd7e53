/* An event names its stack by a key. The stack itself is sent when its key is new. */

INLINE bool send_native(struct thread *thread, const bool sampled)
{
    struct native_record *native = &thread->native;
    native->kind = DETAIL_NATIVE;
    native->process = thread->process;
    native->sender = thread->key;
    native->sampled = sampled;
    u64 frames = REREAD(native->frames);
    if (frames > MAX_NATIVE_FRAMES ||
        details.ringbuf_output(native, sizeof(*native) + frames * sizeof(struct native_frame), BPF_RB_NO_WAKEUP))
        return false;
    return REREAD(native->unwound) != UNWOUND_NEEDS_RULE || send_raw_stack(thread);
}

/* Returns the key, or 0 if the stack could not be sent. */
INLINE u64 capture_stack(struct process *process, struct thread *thread, struct pt_regs *regs, const bool sampled)
{
    struct stack_record *stack = &thread->stack;
    stack->cut = stack->borrowed = 0;
    stack->chain = current_chain(thread);
    stack->key = walk_python(&process->python, thread, mix(mix(mix(1, thread->process), process->epoch), stack->chain));
    thread->native.frames = thread->native.unwound = 0;
    if (process->unwinds)
        stack->key = walk_native(process, thread, regs, REREAD(stack->key));
    if (REREAD(thread->native.unwound) == UNWOUND_NEEDS_RULE)
        stack->key = sampled ? mix(stack->key, bpf_ktime_get_ns()) : mix_raw_stack(process, thread, REREAD(stack->key));
    if (sampled && !announce_codes(&process->python, thread, true))
        return 0;
    u64 key = mix(REREAD(stack->key), stack->cut | stack->borrowed << 1 | thread->native.unwound << 2);
    if (announced.lookup(&key))
        return key;

    stack->kind = DETAIL_STACK;
    stack->process = thread->process;
    stack->sender = thread->key;
    stack->key = key;
    stack->has_ops = process->ops_live && !sampled;
    if (!sampled && !announce_codes(&process->python, thread, false))
        return 0;
    anchor_to_cframes(&process->python, thread);
    if (!send_native(thread, sampled))
        return 0;
    u64 frames = REREAD(stack->python_frames);
    bool urgent = !sampled && REREAD(thread->native.unwound) == UNWOUND_NEEDS_RULE;
    if (frames > MAX_PYTHON_FRAMES || details.ringbuf_output(stack, sizeof(*stack) + frames * sizeof(struct python_frame),
                                                             urgent ? 0 : BPF_RB_NO_WAKEUP))
        return 0;
    mark_announced(REREAD(stack->key));
    return REREAD(stack->key);
}
