/* Reports libraries as the loader adds them. They share a ring with stacks, so each comes before any that uses it. */

#define MAX_LIBRARIES 1024
/* struct r_debug and struct link_map, which <link.h> fixes for debuggers. */
#define DEBUG_MAP 8
#define DEBUG_STATE 24
#define STATE_CONSISTENT 0
#define STATE_DELETE 2

struct link_map {
    u64 bias, name, dynamic, next;
};

INLINE void announce_libraries(struct process *process, u32 number)
{
    struct link_map map = {.next = user_word(process->loader_state + DEBUG_MAP)};
    LOOP (int i = 0; map.next && i < MAX_LIBRARIES; i++) {
        if (read_user(&map, sizeof(map), (void *)map.next))
            return;
        u64 key = mix(mix(SEED_LIBRARY, process->rule_salt), map.dynamic);
        if (announced.lookup(&key))
            continue;
        struct library_record *record = details.ringbuf_reserve(sizeof(*record));
        if (!record)
            return;
        record->kind = DETAIL_LIBRARY;
        record->process = number;
        record->bias = map.bias;
        record->dynamic = map.dynamic;
        read_user_string(record->name, sizeof(record->name), (void *)map.name);
        details.ringbuf_submit(record, 0);
        mark_announced(key);
    }
}

int on_loader(struct pt_regs *ctx)
{
    struct hit hit = decode_hit(ctx);
    struct process *process = processes.lookup(&hit.process);
    if (process) {
        u32 state = user_word(process->loader_state + DEBUG_STATE);
        if (state == STATE_DELETE) {
            /* Another library may be loaded at the same addresses, so a new salt retires all unwind rules. */
            process->rule_salt = mix(process->rule_salt, bpf_ktime_get_ns());
        } else if (state == STATE_CONSISTENT) {
            __sync_fetch_and_add(&process->loads, 1);
            announce_libraries(process, hit.process);
        }
    }
    return stay_on_the_thread_stack(ctx);
}
