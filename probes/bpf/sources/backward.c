/* The start of each backward pass, which marks a step. */

/*
 * Reentrant checkpoints call backward() inside a backward pass. Such a call is on one of autograd's threads, or has
 * its innermost code object further up the stack too. The loop does not branch, for the verifier's sake.
 */
INLINE bool is_inside_another_pass(struct thread *thread)
{
    u64 all_differ = ~0ULL;
    LOOP (u32 i = 1; i < MAX_PYTHON_FRAMES && i < REREAD(thread->stack.python_frames); i++) {
        u64 differs = thread->frames[i].code ^ thread->frames[0].code;
        differs |= -differs;
        OPAQUE(differs);
        all_differ &= differs;
    }
    return (s64)all_differ >= 0 || thread->serves_backward;
}

int on_backward(struct pt_regs *ctx)
{
    struct hit hit = decode_hit(ctx);
    struct process *process = processes.lookup(&hit.process);
    struct thread *thread = process ? current_thread(hit.process) : NULL;
    if (process && thread) {
        /* The mark is sent even while a budget's window is closed. The probe is taken out if it proves costly. */
        u64 began = time_if_metered(process);
        charge_hit(process, hit.process, began);
        struct event event = {.kind = EVENT_BACKWARD_BEGIN, .process = hit.process, .tid = thread->tid};
        /* A step may have several passes. The hash of the Python stack tells them apart. */
        event.backward_caller = walk_python(process, thread, STACK_POINTER(ctx), SEED_STACK);
        event.backward_depth = thread->stack.python_frames;
        event.time = bpf_ktime_get_ns();
        if (began)
            charge_time(hit.process, event.time - began);
        if (!is_inside_another_pass(thread) && !send_event(&event))
            count(COUNT_STEPS);
    }
    return stay_on_the_thread_stack(ctx);
}
