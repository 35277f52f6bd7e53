/* An event names its stack by a key. The stack itself is sent when its key is new. */

/* Returns the key, or 0 if the stack could not be sent. */
INLINE u64 capture_stack(struct process *process, struct thread *thread)
{
    struct stack_record *stack = &thread->stack;
    stack->cut = 0;
    stack->chain = current_chain(thread);
    u64 key = mix(mix(mix(1, thread->process), process->epoch), stack->chain);
    key = walk_python(&process->python, thread, key);
    if (stack->cut)
        count(COUNT_CUT_STACKS);
    key = mix(key, stack->cut);
    if (announced.lookup(&key))
        return key;

    stack->kind = DETAIL_STACK;
    stack->process = thread->process;
    stack->key = key;
    stack->has_ops = process->ops_live;
    if (!announce_codes(&process->python, thread))
        return 0;
    u64 frames = REREAD(stack->python_frames);
    if (frames > MAX_PYTHON_FRAMES ||
        details.ringbuf_output(stack, sizeof(*stack) + frames * sizeof(struct python_frame), BPF_RB_NO_WAKEUP))
        return 0;
    mark_announced(key);
    return key;
}
