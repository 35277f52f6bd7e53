/*
 * Where a rule is missing, the rest of the stack is sent raw for the collector to unwind. Until it has,
 * a tight loop would send the same stack thousands of times. So a raw stack gets a key too, from the
 * words in it that may be return addresses: equal keys mean equal frames.
 */

BPF_F_TABLE("hash", u32, struct code_filter, code_filters, 32768, BPF_F_NO_PREALLOC);

INLINE u64 filter_bit(struct code_filter *filter, u64 bit)
{
    return filter->bits[bit / 8 % CODE_FILTER_BYTES] >> bit % 8;
}

/* Returns 1 if the word may point into code, and otherwise 0. It is in a loop, so it does not branch. */
INLINE u64 looks_like_code(struct code_filter *filter, u64 word)
{
    u64 hash = (word >> 16) * MULTIPLIER;
    return filter_bit(filter, hash >> 44) & filter_bit(filter, hash >> 24) & 1;
}

/* Returns a number that changes when a library comes or goes. If the loader has no probe, it is the size of code. */
INLINE u64 version_of_code(struct process *process)
{
    if (process->loader_state)
        return process->loads;
    return kernel_value(kernel_value(bpf_get_current_task() + TASK_MM, 8) + MM_CODE_PAGES, 8);
}

INLINE u64 mix_raw_stack(struct process *process, struct thread *thread, u64 hash)
{
    struct code_filter *filter = code_filters.lookup(&thread->process);
    /* Without a current filter, equal keys would prove nothing, so the key is made unique. */
    if (!filter || filter->version != version_of_code(process))
        return mix(mix(hash, thread->key), bpf_ktime_get_ns());
    u64 sp = last_stack_pointer(thread), end = stack_end(thread, sp), frame_pointer = thread->native.frame_pointer;
    hash = mix(mix(hash, sp), frame_pointer - sp < end - sp ? frame_pointer : 0);
#ifdef LINK_REGISTER
    hash = mix(hash, thread->native.link_register);
#endif
    u64 page = sp & ~(STACK_PAGE - 1);
    LOOP (int i = 0; i < MAX_STACK_PAGES && page < end; i++, page += STACK_PAGE) {
        read_user(thread->page.words, STACK_PAGE, (void *)page);
        LOOP (u64 slot = FIRST_RETURN_SLOT; slot < STACK_PAGE / 8; slot += RETURN_SLOT_STRIDE) {
            u64 address = page + slot * 8, word = CODE_ADDRESS(thread->page.words[slot]);
            /* The top bit is set if sp <= address < end. */
            u64 in_stack = (sp - 1 - address) & (address - end);
            OPAQUE(in_stack);
            hash = mix(hash, word * (looks_like_code(filter, word) & in_stack >> 63));
        }
    }
    return hash;
}

/* The copy starts 128 bytes below the stack pointer, where a returning function may still have saved registers. */
INLINE bool send_raw_stack(struct thread *thread)
{
    struct page_record *record = &thread->page;
    u64 sp = last_stack_pointer(thread), end = stack_end(thread, sp), page = (sp - 128) & ~(STACK_PAGE - 1);
    record->kind = DETAIL_STACK_PAGE;
    record->sender = thread->key;
    LOOP (int i = 0; i < MAX_STACK_PAGES && page < end; i++, page += STACK_PAGE) {
        record->address = page;
        read_user(record->words, STACK_PAGE, (void *)page);
        if (details.ringbuf_output(record, sizeof(*record), BPF_RB_NO_WAKEUP))
            return false;
    }
    return true;
}
