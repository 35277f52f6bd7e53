/*
 * Identifies the file behind a shared mapping, so that totals count it once however many processes map it.
 * bpf_find_vma needs a callback, which bcc cannot load, so this descends the maple tree of mappings.
 */

#define MAPLE_NODE_MASK 255ULL
#define MAPLE_LEAF 1
#define MAPLE_ALLOCATION_RANGE 3

/* Returns the vm_area_struct that starts at an address. It is 0 while the tree changes, and before Linux 6.1. */
INLINE u64 mapping_at(u64 address)
{
    /* The loader patches in 0 if the kernel has no maple tree. */
    if (!NODE_PIVOTS)
        return 0;
    u64 entry = kernel_value(kernel_value(bpf_get_current_task() + TASK_MM, 8) + MM_TREE_ROOT, 8);
    LOOP (int level = 0; level < 6; level++) {
        u64 node = entry & ~MAPLE_NODE_MASK, type = entry >> 3 & 15;
        u64 pivots = type == MAPLE_ALLOCATION_RANGE ? WIDE_NODE_PIVOTS : NODE_PIVOTS;
        u64 slot = 0;
        LOOP (; slot < NODE_PIVOTS && slot < pivots; slot++) {
            u64 pivot = kernel_value(node + NODE_PIVOT + slot * 8, 8);
            if (address <= pivot || (slot && !pivot))
                break;
        }
        /* In both kinds of node, the slots follow the pivots. */
        entry = kernel_value(node + NODE_PIVOT + (pivots + slot) * 8, 8);
        if (type == MAPLE_LEAF)
            return kernel_value(entry + MAPPING_START, 8) == address ? entry : 0;
    }
    return 0;
}

INLINE u32 shared_file_at(u64 address)
{
    u64 mapping = mapping_at(address);
    u64 file = mapping ? kernel_value(mapping + MAPPING_FILE, 8) : 0;
    if (!file)
        return 0;
    u64 inode = kernel_value(file + FILE_INODE, 8);
    u64 device = kernel_value(kernel_value(inode + INODE_FILESYSTEM, 8) + FILESYSTEM_DEVICE, 4);
    return kernel_value(inode + INODE_NUMBER, 8) ^ device * MULTIPLIER >> 32;
}
