/* Buffers that tensors wrap and PyTorch did not allocate: from_numpy, frombuffer, from_blob. */

/* In at::TensorMaker: the data, and the part of its deleter, a std::function, that is null if there is none. */
#define MAKER_DATA 0
#define MAKER_DELETER 80
/* Older releases keep the buffer's address after the deleter in the deleter's context, and newer ones first. */
#define OLDER_CONTEXT_DATA 32

/*
 * Reads what an earlier call returned. The cookie's argument names the register that holds it. If it was spilled, the
 * cookie's count of pushed bytes is reused as its distance from the stack pointer or the frame pointer.
 */
INLINE u64 call_result(struct pt_regs *regs, struct hit *hit)
{
    if (hit->argument == ABOVE_STACK_POINTER)
        return user_word(hit->entry_sp);
    if (hit->argument == BELOW_FRAME_POINTER)
        return user_word(FRAME_POINTER(regs) - (hit->entry_sp - STACK_POINTER(regs)));
    return ((u64 *)regs)[hit->argument % GENERAL_REGISTERS];
}

/* The address, the size and the device each come from a site of their own. */
INLINE bool decode_wrapping(struct pt_regs *ctx, struct hit *hit, struct event *event)
{
    struct thread *thread = current_thread(hit->process);
    if (!thread)
        return false;
    struct pt_regs *regs = &thread->registers;
    read_kernel(regs, sizeof(*regs), ctx);
    event->block_pool = PROVIDER_WRAPPED;
    switch (hit->hook) {
    case HOOK_WRAP_BEGIN:
        thread->wrapped = user_word(ARGUMENT_1(regs) + MAKER_DATA);
        thread->wrap_has_deleter = user_word(ARGUMENT_1(regs) + MAKER_DELETER) != 0;
        thread->wrapped_size = 0;
        return false;
    case HOOK_WRAP_SIZE:
        thread->wrapped_size = call_result(regs, hit);
        event->kind = EVENT_BLOCK_BORROW;
        /* With no deleter there is no later site to tell the device. Memory that can be read is the CPU's. */
        if (thread->wrap_has_deleter || read_user(thread->buffer, 1, (void *)thread->wrapped))
            return false;
        break;
    case HOOK_WRAP_OWN:
        event->kind = EVENT_BLOCK_ALLOCATE;
        event->block_device = one_name(ARGUMENT_3_AFTER_RESULT(regs));
        if (ARGUMENT_1_AFTER_RESULT(regs) != thread->wrapped)
            return false;
        break;
    default:
        event->kind = EVENT_BLOCK_FREE;
        event->block_address = user_word(ARGUMENT_1(regs));
        event->block_other_address = user_word(ARGUMENT_1(regs) + OLDER_CONTEXT_DATA);
        return true;
    }
    event->block_address = thread->wrapped;
    event->block_size = thread->wrapped_size;
    thread->wrapped = 0;
    return event->block_address && event->block_size > 0;
}
