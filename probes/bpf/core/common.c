/*
 * The rings, the counters and the helpers that every program uses. Structs, enums and constants that no C file
 * declares are generated: see Assembly.text in probes/assembly.py.
 *
 * The verifier follows every path, so code in loops often computes with masks instead of branching. Two idioms recur:
 * `x | -x` has its top bit set unless x is 0, and `(s64)x >> 63` spreads that bit into a mask of all ones.
 */

#define INLINE static __always_inline
/* Unrolling costs seconds of compile time and gains nothing. */
#define LOOP _Pragma("nounroll") for
/* A bound that was stored and read back is unknown to the verifier, so its paths merge. */
#define REREAD(x) (*(volatile typeof(x) *)&(x))
/* Hides a value from the compiler, which could move a bounds check away from it or turn a mask back into a branch. */
#define OPAQUE(x) asm volatile("" : "+r"(x))
/* A number that only the host knows, such as an offset in a kernel struct. The loader patches this instruction. */
#define HOST_VALUE(placeholder) ({ u64 value; asm volatile("%0 = " #placeholder " ll" : "=r"(value)); value; })

/* Declares a struct's bytes as a map value. bcc compiles a printer for each member, which for arrays takes seconds. */
#define AS_BYTES(name) struct name##_bytes { char bytes[sizeof(struct name)]; }

/* Under their usual names, bcc reads all of /proc/kallsyms again for each call that it compiles. */
static long (*read_user)(void *, u32, const void *) = (void *)BPF_FUNC_probe_read_user;
static long (*read_user_string)(void *, u32, const void *) = (void *)BPF_FUNC_probe_read_user_str;
static long (*read_kernel)(void *, u32, const void *) = (void *)BPF_FUNC_probe_read_kernel;

/* Records of one size, which the collector decodes as an array. It sets the sizes of both rings. */
BPF_RINGBUF_OUTPUT(events, 1);
/* Everything that is sent once: stacks, code objects, names, forks and exits. */
BPF_RINGBUF_OUTPUT(details, 1);
BPF_ARRAY(counters, u64, COUNTERS);
/* A process is reported from the moment that the collector puts it here. */
BPF_F_TABLE("hash", u32, struct process, processes, 32768, BPF_F_NO_PREALLOC);
/* The keys of the stacks and op chains that the collector has been sent. */
BPF_TABLE("lru_hash", u64, u8, announced, 131072);
/* This stays empty. See stay_on_the_thread_stack. */
BPF_PROG_ARRAY(no_programs, 1);

/* Each kind of hash starts from its own seed, as several kinds of key share `announced`. */
#define SEED_STACK 1
#define SEED_CHAIN 2
#define SEED_FINGERPRINT 4
#define SEED_LIBRARY 5
#define SEED_SIGNATURE 6

struct hit {
    u32 process; /* The key in `processes`. */
    u16 argument; /* Its meaning depends on the hook. */
    u8 hook;
    u64 entry_sp; /* The stack pointer as it was at the probed function's entry. */
};

/* Unpacks what `cookie` in probes/layouts.py packed. */
INLINE struct hit decode_hit(struct pt_regs *ctx)
{
    u64 cookie = bpf_get_attach_cookie(ctx);
    struct hit hit = {
        .process = cookie >> 32,
        .argument = cookie >> 16,
        .hook = cookie & 31,
        .entry_sp = STACK_POINTER(ctx) + (cookie >> 5 & 2047) * 8,
    };
    return hit;
}

/*
 * Must end every uprobe program that has no other tail call. A uprobe program can be preempted, yet since Linux 6.13
 * it may be given a per-CPU "private stack", which the next thread to hit a probe would overwrite. The verifier gives
 * none to a program that has a tail call (check_max_stack_depth), even one that never succeeds.
 */
INLINE int stay_on_the_thread_stack(struct pt_regs *ctx)
{
    no_programs.call(ctx, 0);
    return 0;
}

INLINE void count(int counter)
{
    u64 *value = counters.lookup(&counter);
    if (value)
        __sync_fetch_and_add(value, 1);
}

/* This and kernel_value return 0 for memory that cannot be read. */
INLINE u64 user_word(u64 address)
{
    u64 word;
    read_user(&word, sizeof(word), (void *)address);
    return word;
}

INLINE u64 kernel_value(u64 address, u32 size)
{
    u64 value = 0;
    read_kernel(&value, size, (void *)address);
    return value;
}

/* The types of c10::Device. */
#define DEVICE_CPU 0
#define DEVICE_CUDA 1
#define DEVICE_HIP 6

/* Normalises a device, as tracer/model/devices.py does: the CPU has no index, and HIP becomes CUDA. */
INLINE u16 one_name(u16 device)
{
    return (u8)device == DEVICE_CPU ? DEVICE_CPU : (u8)device == DEVICE_HIP ? (device & 0xff00) | DEVICE_CUDA : device;
}

INLINE u64 mix(u64 hash, u64 word)
{
    hash = (hash ^ word) * MULTIPLIER;
    return hash ^ hash >> 29;
}

INLINE void mark_announced(u64 key)
{
    u8 yes = 1;
    announced.insert(&key, &yes);
}

/* The collector polls, because a wake-up would cost the target more than the rest of the event. */
INLINE bool send_event(struct event *event)
{
    return events.ringbuf_output(event, sizeof(*event), BPF_RB_NO_WAKEUP) == 0;
}
