/* Unwinds the native stack by rules that the collector has taken from .eh_frame. */

#define RULE_MASK ((1ULL << RULE_BITS) - 1)
#define CACHE_BITS 14
#define FRAMES_PER_STAGE 128

BPF_TABLE("lru_hash", u64, u32, rules, 131072);

/* A cache in front of `rules`, as an array lookup is inlined and a hash lookup is not. A slot has a tag and a rule. */
struct rule_cache {
    u64 slots[1 << CACHE_BITS];
};
AS_BYTES(rule_cache);
BPF_ARRAY(rule_caches, struct rule_cache_bytes, 1);

/* Returns the unwind rule for an address, or 0 if the collector has not supplied it yet. */
INLINE u64 rule_at(struct rule_cache *cache, u64 salt, u64 pc)
{
    u64 key = (pc ^ salt) * MULTIPLIER;
    u64 *slot = &cache->slots[key >> (64 - CACHE_BITS)];
    u64 tag = key << CACHE_BITS & ~RULE_MASK, entry = REREAD(*slot);
    if ((entry & ~RULE_MASK) == tag)
        return entry & RULE_MASK;
    u32 *rule = rules.lookup(&key);
    if (!rule)
        return 0;
    entry = *rule & RULE_MASK;
    REREAD(*slot) = tag | entry;
    return entry;
}

/* Returns a word of the stack, or 0 if it is unreadable. Unwinding only goes up, so the buffer is filled upwards. */
INLINE u64 stack_word(struct thread *thread, u64 address)
{
    u64 offset = address - thread->buffer_start;
    if (offset >= thread->buffer_size) {
        u64 size = (stack_end(thread, address) - address) & ~7ULL;
        size = size < BUFFER_BYTES ? size : BUFFER_BYTES;
        OPAQUE(size);
        /* A large frame may have pages that were never touched. */
        if (!size || size > BUFFER_BYTES || read_user(thread->buffer, size, (void *)address)) {
            size = STACK_PAGE - address % STACK_PAGE;
            read_user(thread->buffer, size, (void *)address);
        }
        thread->buffer_start = address;
        thread->buffer_size = size;
        offset = 0;
    }
    offset /= 8;
    OPAQUE(offset);
    return offset < BUFFER_BYTES / 8 ? thread->buffer[offset] : 0;
}

INLINE void begin_native(struct process *process, struct thread *thread, struct pt_regs *regs)
{
    thread->next_pc = PROGRAM_COUNTER(regs);
    thread->next_sp = STACK_POINTER(regs);
    thread->buffer_size = 0;
    thread->native.frame_pointer = FRAME_POINTER(regs);
#ifdef LINK_REGISTER
    thread->native.link_register = LINK_REGISTER(regs);
#endif
    thread->native.rule_salt = process->rule_salt;
    thread->native.unwound = UNWOUND_CUT;
    thread->stack.key = mix(thread->stack.key, thread->native.rule_salt);
    thread->walk_start =
        mix(mix(mix(thread->stack.key, thread->next_pc), thread->next_sp), thread->native.link_register);
    thread->walked.hidden_key = thread->walk_start;
    thread->walk_slots = 0;
}

/* Reads a return address, and notes its place and value for remember_stack. */
INLINE u64 return_address_at(struct thread *thread, u64 address)
{
    u64 word = stack_word(thread, address);
    thread->walked.slots[thread->walk_slots++ % REMEMBERED_FRAMES] = (address - thread->native_frames[0].sp) / 8 + 1;
    thread->walked.hidden_key = mix(thread->walked.hidden_key, word);
    return word;
}

/* Adds frames to the stack and its key, and tells whether it is done. symbolizer/unwind.py must unwind alike. */
INLINE bool walk_native(struct thread *thread)
{
    struct native_record *native = &thread->native;
    u64 pc = thread->next_pc, sp = thread->next_sp;
    int zero = 0;
    struct rule_cache *cache = (void *)rule_caches.lookup(&zero);
    if (!cache)
        return true;
    LOOP (int i = 0; i < FRAMES_PER_STAGE; i++) {
        struct native_frame *frame = &thread->native_frames[REREAD(native->frames)++ % MAX_NATIVE_FRAMES];
        frame->pc = pc;
        frame->sp = sp;
        thread->stack.key = mix(thread->stack.key, pc);
        u64 rule = rule_at(cache, native->rule_salt, pc), base = rule & 7;
        u64 offset = RULE_OFFSET(rule), caller_sp = sp + offset;
        if (base == BASE_FRAME_POINTER) {
            caller_sp = native->frame_pointer + offset;
        } else if (base == BASE_REALIGNED) {
            caller_sp = user_word(native->frame_pointer - offset);
            native->frame_pointer = user_word(native->frame_pointer);
        } else if (base != BASE_STACK_POINTER) {
            native->unwound = !rule ? UNWOUND_NEEDS_RULE : base == BASE_OUTERMOST ? UNWOUND_WHOLE : UNWOUND_CUT;
            return true;
        }
        if (RULE_HAS_FRAME_POINTER(rule))
            native->frame_pointer = stack_word(thread, caller_sp - RULE_FRAME_POINTER(rule));
        if (RULE_RETURN_ADDRESS(rule)) {
            pc = return_address_at(thread, caller_sp - RULE_RETURN_ADDRESS(rule));
            if (caller_sp <= sp)
                return true;
        } else {
            /* Only the innermost function can have left its return address in a register, and have no frame. */
            pc = native->link_register;
        }
#ifdef LINK_REGISTER
        native->link_register = 0;
#endif
        pc = CODE_ADDRESS(pc);
        if (!pc)
            return true;
        sp = caller_sp;
        /* A return address follows its call, and may lie outside the calling function. */
        pc--;
    }
    thread->next_pc = pc;
    thread->next_sp = sp;
    return native->frames >= MAX_NATIVE_FRAMES;
}

INLINE u64 last_stack_pointer(struct thread *thread)
{
    return thread->native_frames[(REREAD(thread->native.frames) - 1) % MAX_NATIVE_FRAMES].sp;
}
