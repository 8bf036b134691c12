cdef extern from "rdma_transport.h" nogil:
    enum:
        RT_PROTOCOL_VERSION
        RT_MAX_SCOPE
        RT_MAX_KEY
        RT_MAX_DIMENSIONS
        RT_MAX_PARTS
        RT_MAX_REASON
        RT_ANY_PEER
        RT_DTYPE_COUNT
        RT_BIG_ENDIAN
        RT_MESSAGE_TYPES
    uint64_t RT_ALL_DTYPES

    ctypedef enum rt_status:
        RT_OK
        RT_PENDING
        RT_CANCELLED
        RT_WITHDRAWN
        RT_CLOSED
        RT_ABORTED
        RT_MISMATCH
        RT_PEER_LOST
        RT_UNREACHABLE
        RT_NO_MEMORY
        RT_INVALID
        RT_UNAVAILABLE
        RT_GPU_FAILED

    ctypedef struct rt_error:
        char text[512]

    ctypedef struct rt_bytes:
        const char *data
        size_t length

    const char *rt_dtype_name(unsigned code)

    ctypedef enum rt_form:
        RT_ARRAY
        RT_MAPPING
        RT_DEAD
        RT_TREE

    ctypedef struct rt_part:
        rt_bytes name
        void *data
        unsigned dtype
        unsigned dimensions
        const int64_t *shape
        const int64_t *strides
        const int64_t *rows

    ctypedef struct rt_tensor:
        rt_form form
        size_t count
        const rt_part *parts
        rt_bytes structure

    ctypedef struct rt_reader:
        rt_form form
        size_t count
        rt_bytes structure
        rt_part part
        uint64_t offset
        uint64_t size
        size_t position

    bint rt_reader_open(rt_reader *, rt_bytes)
    bint rt_reader_next(rt_reader *)

    ctypedef struct rt_region
    rt_region *rt_region_share(size_t size)
    rt_region *rt_region_adopt(void *data, size_t size, bint writable)
    void rt_region_forget(rt_region *)
    void rt_region_release(rt_region *)
    void *rt_region_data(const rt_region *)
    size_t rt_mr_count()

    ctypedef struct rt_engine
    ctypedef struct rt_lane

    ctypedef struct rt_options:
        int size
        int rank
        double peer_timeout
        double spin
        uint64_t max_buffered_bytes
        bint gpu_ipc
        bint gpudirect

    ctypedef struct rt_attachment:
        double peer_timeout
        bint same_host
        bint restarted
        int lead
        uint64_t headers_seen
        rt_bytes cpus
        uint32_t credits_kept

    rt_engine *rt_engine_open(const rt_options *, rt_error *)
    rt_status rt_engine_inherit(rt_engine *, rt_engine *predecessor)
    rt_status rt_engine_attach(rt_engine *, int peer, rt_lane *, const rt_attachment *, rt_error *)
    void rt_engine_give_up(rt_engine *, int peer, rt_status, const char *reason)
    void rt_engine_drop(rt_engine *, int peer, const char *reason)
    void rt_engine_leave(rt_engine *)
    bint rt_engine_await_jobs(rt_engine *, double timeout)
    bint rt_engine_drain(rt_engine *, double timeout)
    void rt_engine_close(rt_engine *)
    void rt_engine_free(rt_engine *)
    bint rt_engine_inert(const rt_engine *)
    int rt_engine_add_guest(rt_engine *)
    void rt_engine_expect_guests(rt_engine *)
    void rt_engine_dismiss(rt_engine *, int guest)
    bint rt_engine_vacate(rt_engine *, int guest)

    ctypedef enum rt_notice_kind:
        RT_NOTICE_WANTED
        RT_NOTICE_LOST
        RT_NOTICE_LEFT
        RT_NOTICE_REOPENING
        RT_NOTICE_WARNING
        RT_NOTICE_RECOVERED

    ctypedef struct rt_notice:
        rt_notice_kind kind
        int peer
        char text[512]

    int rt_engine_notice_descriptor(const rt_engine *)
    bint rt_engine_next_notice(rt_engine *, rt_notice *)

    ctypedef struct rt_lane_options:
        int socket
        bint calling
        const void *route

    ctypedef struct rt_address:
        bint last
        size_t length
        char bytes[128]

    rt_lane *rt_lane_open(rt_engine *, const char *transport, const rt_lane_options *, rt_error *)
    rt_status rt_lane_connect(rt_engine *, rt_lane *, rt_bytes theirs, rt_address *, rt_error *)
    rt_lane *rt_lane_bond(rt_engine *, rt_lane *const *, const int *rails, int count, int active,
                          bint calling, rt_error *)
    uint64_t rt_lockable_bytes()
    int rt_lane_get_refusal(const rt_lane *)
    void rt_lane_close(rt_engine *, rt_lane *)

    ctypedef struct rt_transfer

    ctypedef struct rt_key:
        rt_bytes scope
        rt_bytes text
        bint has_step
        uint64_t step

    ctypedef enum rt_until:
        RT_UNTIL_ANY
        RT_UNTIL_ALL

    void rt_before_delay(void (*let_go)(void *) noexcept nogil, void *context)
    rt_transfer *rt_send(
        rt_engine *, int peer, const rt_key *, const rt_tensor *, rt_status *, rt_error *)
    bint rt_send_at_once(rt_engine *, int peer, const rt_key *, const rt_tensor *)
    rt_transfer *rt_receive(
        rt_engine *, int peer, const rt_key *, const rt_tensor *, uint64_t dtypes, rt_status *,
        rt_error *)
    rt_status rt_abort(rt_engine *, rt_bytes scope, uint64_t step, rt_bytes reason)
    bint rt_wait(rt_transfer **, size_t count, rt_until, double timeout)
    bint rt_buffer_send(rt_transfer *, double timeout)
    rt_status rt_cancel(rt_transfer *)
    void rt_cancel_forced(rt_transfer *)
    void rt_cancel_stalled(rt_transfer *)
    rt_status rt_transfer_status(const rt_transfer *)
    int rt_transfer_peer(const rt_transfer *)
    const char *rt_transfer_detail(const rt_transfer *)
    rt_bytes rt_transfer_found(const rt_transfer *)
    rt_bytes rt_transfer_description(const rt_transfer *)
    rt_region *rt_transfer_take(rt_transfer *)
    uint64_t rt_transfer_arrival(const rt_transfer *)
    bint rt_transfer_can_restore(rt_transfer *)
    rt_region *rt_transfer_copy_out(const rt_transfer *)
    uint64_t rt_transfer_restore(rt_transfer *, rt_region *payload)
    bint rt_transfer_reclaim(rt_transfer *, uint64_t id)
    ctypedef struct rt_cq
    rt_cq *rt_cq_open(rt_engine *, bint passive)
    void rt_cq_close(rt_cq *)
    bint rt_cq_add(rt_cq *, rt_transfer *, void *context)
    int rt_cq_wait(rt_cq *, void **contexts, int capacity, double timeout)
    void rt_cq_wake(rt_cq *)
    void rt_transfer_release(rt_transfer *)

    const char *rt_message_name(unsigned type)

    enum:
        RT_MAX_RAILS
        RT_MAX_BONDED

    ctypedef struct rt_rail_stats:
        char device[64]
        bint up
        uint64_t bytes_sent

    int rt_engine_rail_stats(rt_engine *, int peer, rt_rail_stats *)

    ctypedef struct rt_peer_stats:
        const char *transport
        bint linked
        bint backlogged
        double silence
        uint64_t bytes_sent
        uint64_t bytes_received
        uint64_t bytes_staged
        uint64_t buffered_bytes
        uint64_t headers_seen
        uint32_t credits_kept
        uint64_t sent[RT_MESSAGE_TYPES]
        uint64_t received[RT_MESSAGE_TYPES]
        uint64_t gpu_bytes[3]
        int gpu_path
        char gpu_why[192]

    void rt_engine_peer_stats(rt_engine *, int peer, rt_peer_stats *)

    ctypedef enum rt_item_kind:
        RT_ITEM_SEND
        RT_ITEM_RECEIVE
        RT_ITEM_UNEXPECTED, RT_ITEM_FETCH

    ctypedef struct rt_item:
        rt_item_kind kind
        rt_key key
        int peer
        double age

    rt_item *rt_engine_list(rt_engine *, size_t *count)
    rt_item *rt_engine_nearest(rt_engine *, int peer, const rt_key *)
    size_t rt_engine_count(rt_engine *, rt_item_kind, int peer, rt_bytes scope)

    ctypedef enum rt_record_kind:
        RT_RECORD_SENT
        RT_RECORD_RECEIVED
        RT_RECORD_SEND
        RT_RECORD_RECEIVE
        RT_RECORD_COLLECTIVE

    ctypedef struct rt_record:
        rt_record *next
        rt_record_kind kind
        double time
        int peer
        rt_key key
        uint64_t number
        uint64_t size
        const char *message
        const char *path
        rt_status status

    void rt_engine_start_trace(rt_engine *)
    rt_record *rt_engine_take_records(rt_engine *, uint64_t *dropped)
    void rt_records_free(rt_record *)


cdef extern from "rdma_transport_verbs.h" nogil:
    ctypedef struct rt_verbs_options:
        const char *device
        int port
        int gid_index
        int pkey_index
        int queue_depth
        int timeout
        int retry_count
        int service_level
        int mtu
        int traffic_class
        bint was_used

    ctypedef struct rt_verbs_port:
        char device[64]
        int port
        int gid_index
        int roce_version
        uint32_t mtu
        uint32_t interface
        uint8_t gid[16]
        const char *problem

    int rt_verbs_list(rt_verbs_port *, int capacity, rt_error *)
