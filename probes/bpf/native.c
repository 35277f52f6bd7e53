/* Unwinds the native stack by rules that the collector has taken from .eh_frame. */

#define RULE_BITS 26
#define RULE_MASK ((1ULL << RULE_BITS) - 1)
#define CACHE_BITS 14

BPF_TABLE("lru_hash", u64, u32, rules, 131072);

/* An array lookup is inlined and a hash lookup is not. A slot holds its tag and its rule in one word. */
struct rule_cache {
    u64 slots[1 << CACHE_BITS];
};
BPF_ARRAY(rule_caches, struct rule_cache, 1);

/* 0 if the rule has not been learned. */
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

/* Fills thread->native_frames, and returns `hash` with them mixed in. symbolizer/unwind.py is its twin. */
INLINE u64 walk_native(struct process *process, struct thread *thread, struct pt_regs *regs, u64 hash)
{
    struct native_record *native = &thread->native;
    u64 pc = PROGRAM_COUNTER(regs), sp = STACK_POINTER(regs), salt = process->rule_salt;
    /* Most frames save the frame pointer and few use it, so it is read only when it is needed. */
    u64 saved_at = 0;
    native->frame_pointer = FRAME_POINTER(regs);
    native->rule_salt = salt;
    native->unwound = UNWOUND_CUT;
    int zero = 0;
    struct rule_cache *cache = rule_caches.lookup(&zero);
    if (!cache)
        return hash;
    hash = mix(hash, salt);
    LOOP (u32 i = 0; i < MAX_NATIVE_FRAMES; i++) {
        thread->native_frames[i].pc = pc;
        thread->native_frames[i].sp = sp;
        native->frames = i + 1;
        hash = mix(hash, pc);
        u64 rule = rule_at(cache, salt, pc), base = rule & 7;
        u64 offset = (rule >> 10) * 8, saved = (rule >> 3 & 127) * 8, above = sp + offset;
        if (base != BASE_STACK_POINTER) {
            if (saved_at)
                native->frame_pointer = user_word(saved_at);
            saved_at = 0;
            if (base == BASE_FRAME_POINTER) {
                above = native->frame_pointer + offset;
            } else if (base == BASE_REALIGNED) {
                above = user_word(native->frame_pointer - offset);
                saved_at = native->frame_pointer;
            } else {
                native->unwound = !rule ? UNWOUND_NEEDS_RULE : base == BASE_OUTERMOST ? UNWOUND_WHOLE : UNWOUND_CUT;
                break;
            }
        }
        if (saved)
            saved_at = above - saved;
        pc = user_word(above - 8);
        if (above <= sp || !pc)
            break;
        sp = above;
        pc--;
    }
    return hash;
}
