/* What tests see of the double, and set in it. stand_ins/double.py has the same fields. */
typedef struct double_state {
    long fault;
    long copies_allowed; /* on the library's streams, before they stall; -1 for any number */
    long kernels_end;    /* at once, whatever time they have left */
    long copies_queued;
    long events;
    long locked_bytes;
    long fast_bytes; /* copied between device memory and locked pages, or within the device */
    long pageable_bytes;
    long imports_made;
    long imports_open;
    long card; /* 1 if it takes dma-bufs, 2 if it takes peer memory */
    void (*on_call)(void);
    void (*on_flush)(void);
    char failing[64]; /* functions whose names start so */
    char misuse[128];
} double_state;
