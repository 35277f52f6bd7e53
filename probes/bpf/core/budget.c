/* Under a budget, each hit is charged to its process. When a process has spent its credit, its window closes. */

/* What a hit costs beyond the trap and the time that is measured here. */
#define UNTIMED_NS 100
/* A walk that seems to take longer was preempted, and that time is another process's. */
#define LONGEST_WALK_NS 500000

BPF_F_TABLE("hash", u32, struct meter, meters, 32768, BPF_F_NO_PREALLOC);

/* Tells whether the window is open. Closing it silences the probes at once; the collector then removes them. */
INLINE bool charge_hit(struct process *process, u32 number, u64 now)
{
    if (!process->metered)
        return true;
    struct meter *meter = meters.lookup(&number);
    if (!meter)
        return false;
    __sync_fetch_and_add(&meter->hits, 1);
    __sync_fetch_and_add(&meter->spent_ns, meter->trap_ns + UNTIMED_NS);
    if (meter->closed_ns)
        return false;
    s64 credit = now - meter->credit_from_ns - meter->spent_ns * meter->scale;
    if (credit > (s64)MAX_CREDIT_NS)
        meter->credit_from_ns += credit - MAX_CREDIT_NS;
    if (credit >= 0)
        return true;
    meter->seen_hits = meter->hits;
    meter->closed_ns = now;
    struct lifecycle_record record = {.kind = DETAIL_WINDOW_END, .time = now, .value = number};
    details.ringbuf_output(&record, sizeof(record), BPF_RB_FORCE_WAKEUP);
    return false;
}

/* Charges the measured time of a stack walk, whose cost varies too much for a fixed price. */
INLINE void charge_time(u32 number, u64 nanoseconds)
{
    struct meter *meter = meters.lookup(&number);
    if (meter)
        __sync_fetch_and_add(&meter->spent_ns, nanoseconds < LONGEST_WALK_NS ? nanoseconds : LONGEST_WALK_NS);
}

/* Counts every block in a window, sampled or not, to tell a leak from a queue that frees as many as it keeps. */
INLINE void count_block(struct process *process, struct event *event)
{
    u32 number = event->process;
    struct meter *meter = process->metered ? meters.lookup(&number) : NULL;
    if (meter && (event->kind == EVENT_BLOCK_ALLOCATE || event->kind == EVENT_BLOCK_FREE))
        __sync_fetch_and_add(event->kind == EVENT_BLOCK_FREE ? &meter->frees : &meter->allocations, 1);
}

INLINE u64 time_if_metered(struct process *process)
{
    return process->metered ? bpf_ktime_get_ns() : 0;
}
