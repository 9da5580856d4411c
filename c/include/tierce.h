// tierce: collective communication for distributed training. Link with `pkg-config --libs tierce`.
//
// Errors. Every call returns 0, or a code that tierce_last_error() puts in words. A null pointer or
// a bad value is such an error. After an error between ranks, the call's output is unspecified and
// the context stays failed. Every rank must make the same collective calls in the same order.
//
// Memory. A call's last argument is NULL for host memory, and the call returns when it has ended.
// For memory on a GPU it is a cudaStream_t of that GPU. The call then returns once it is queued,
// and is ordered on that stream as a kernel would be. With NULL, memory on a GPU is ordered on the
// default stream, and the call returns when it has ended.
//
// A buffer must hold as many elements as the call says. Until the call has ended, it and the stream
// must stay alive, nothing else may write it, and nothing else may read an output. A pointer may be
// NULL where its count is 0. Any thread may use a context, until one passes it to tierce_destroy.
//
// Stability. A program that was built against one release runs with every later one. No function is
// removed or changes its arguments, no constant changes its value, and tierce_envelope keeps its
// fields. The other structs are opaque. New abilities come as new functions and constants, so take
// a code that you do not know for a failure. The ranks of one job must all have the same release.

#ifndef TIERCE_H
#define TIERCE_H

// scripts/generate-header writes this file with cbindgen. Do not edit it.

#include <stddef.h>
#include <stdint.h>

// In place of a sender, this accepts any.
#define TIERCE_ANY_RANK -1

// A process's part in a job or in a group: what NCCL and MPI call a communicator.
typedef struct tierce_context tierce_context;

// Calls that have been started.
typedef struct tierce_request tierce_request;

// What a call returns: 0, or the broad cause of its failure. Later releases may add causes.
typedef int tierce_status;

// The type of a buffer's elements. A `TIERCE_BOOL` is one byte.
typedef int tierce_type;

// How the ranks' values are combined. `TIERCE_AVG` is for floats, and the bitwise operations are for the
// other types. No operation has the number of a type, so passing one for the other is an error.
typedef int tierce_op;

// Describes a message that waits for its receive.
typedef struct tierce_envelope {
    // The sender, or -1 if there is no message.
    int from;
    tierce_type dtype;
    uint64_t tag;
    size_t count;
} tierce_envelope;

// The call has succeeded.
#define TIERCE_SUCCESS 0

// An argument or a variable was refused. The context stays usable, unless other ranks made the call.
#define TIERCE_INVALID_INPUT 1

// The ranks could not form a job.
#define TIERCE_JOIN_FAILED 2

// The ranks disagreed about a call.
#define TIERCE_MISMATCH 3

// A rank exited, or fell silent. The others can go on with `tierce_shrink`.
#define TIERCE_RANK_LOST 4

// Live ranks did not join, or did not enter a call, in time.
#define TIERCE_TIMEOUT 5

// A rank called `tierce_abort`.
#define TIERCE_ABORTED 6

// The operating system, the GPU's driver or NCCL refused something.
#define TIERCE_SYSTEM_ERROR 7

// This is a bug in tierce. Destroy the context.
#define TIERCE_INTERNAL_ERROR 8

#define TIERCE_F16 1

#define TIERCE_BF16 2

#define TIERCE_F32 3

#define TIERCE_F64 4

#define TIERCE_I8 5

#define TIERCE_U8 6

#define TIERCE_I16 7

#define TIERCE_I32 8

#define TIERCE_U32 9

#define TIERCE_I64 10

#define TIERCE_U64 11

#define TIERCE_BOOL 12

#define TIERCE_SUM 101

#define TIERCE_PROD 102

#define TIERCE_MIN 103

#define TIERCE_MAX 104

#define TIERCE_AVG 105

#define TIERCE_BIT_AND 106

#define TIERCE_BIT_OR 107

#define TIERCE_BIT_XOR 108

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Opens a batch on this thread. Until it ends, calls only start, so sends and receives may come in any order.
// They may be on several contexts. Batches may be nested, and only the outermost counts.
tierce_status tierce_batch_begin(void);

// Ends the batch. It waits for the calls that had no stream, and makes each stream wait for its own. It returns
// the first error among them.
tierce_status tierce_batch_end(void);

// Ends the batch without waiting, so that its calls go on in the background. No stream waits for them. Pass
// the request to `tierce_wait` before you touch their buffers.
tierce_status tierce_batch_detach(struct tierce_request **request);

// Waits until the request's calls have ended, on a GPU too, and returns the first error among them. It frees
// the request in any case.
tierce_status tierce_wait(struct tierce_request *request);

// Waits for at most `seconds`, and sets `*has_ended` to 1 if `tierce_wait` would return at once, or else to 0.
tierce_status tierce_ends_within(const struct tierce_request *request,
                                 double seconds,
                                 int *has_ended);

// Waits until every rank has called it.
tierce_status tierce_barrier(struct tierce_context *ctx);

// Fills `output` with the reduction of every rank's `input`, which may be the same buffer.
tierce_status tierce_all_reduce(struct tierce_context *ctx,
                                const void *input,
                                void *output,
                                size_t count,
                                tierce_type dtype,
                                tierce_op op,
                                void *stream);

// Replaces each of `tensor_count` tensors with its mean over the ranks, in one call. Tensor `i` has `counts[i]`
// elements. The two lists are on the host, and are read before this returns.
tierce_status tierce_average(struct tierce_context *ctx,
                             void *const *tensors,
                             const size_t *counts,
                             size_t tensor_count,
                             tierce_type dtype,
                             void *stream);

// Fills `output` with the `input` of rank `root`, which may be the same buffer. Other ranks' inputs are ignored.
tierce_status tierce_broadcast(struct tierce_context *ctx,
                               const void *input,
                               void *output,
                               size_t count,
                               tierce_type dtype,
                               int root,
                               void *stream);

// Fills the `output` of rank `root` with the reduction of every rank's `input`, which may be the same buffer.
// Other ranks' outputs are ignored.
tierce_status tierce_reduce(struct tierce_context *ctx,
                            const void *input,
                            void *output,
                            size_t count,
                            tierce_type dtype,
                            tierce_op op,
                            int root,
                            void *stream);

// Fills `output` with the `count` elements of every rank's `input`, in rank order. The input may be this rank's
// own share of the output.
tierce_status tierce_all_gather(struct tierce_context *ctx,
                                const void *input,
                                void *output,
                                size_t count,
                                tierce_type dtype,
                                void *stream);

// As `tierce_all_gather`, where rank `r` has `counts[r]` elements. The buffers must not overlap.
tierce_status tierce_all_gather_varying(struct tierce_context *ctx,
                                        const void *input,
                                        void *output,
                                        const size_t *counts,
                                        tierce_type dtype,
                                        void *stream);

// Fills `output` with this rank's share of the reduction of every rank's `input`. Each share has `count` elements.
// The output may be this rank's own share of the input, but that costs a temporary copy of the input.
tierce_status tierce_reduce_scatter(struct tierce_context *ctx,
                                    const void *input,
                                    void *output,
                                    size_t count,
                                    tierce_type dtype,
                                    tierce_op op,
                                    void *stream);

// Sends share `r` of `input` to rank `r`, and fills share `r` of `output` from rank `r`. Each share has `count`
// elements. The buffers must not overlap.
tierce_status tierce_all_to_all(struct tierce_context *ctx,
                                const void *input,
                                void *output,
                                size_t count,
                                tierce_type dtype,
                                void *stream);

// As `tierce_all_to_all`, with `sent[r]` elements to rank `r`, and `expected[r]` from it.
tierce_status tierce_all_to_all_varying(struct tierce_context *ctx,
                                        const void *input,
                                        void *output,
                                        const size_t *sent,
                                        const size_t *expected,
                                        tierce_type dtype,
                                        void *stream);

// Fills the `output` of rank `root` with the `count` elements of every rank's `input`. The root's input may be
// its own share of the output. Other ranks' outputs are ignored.
tierce_status tierce_gather(struct tierce_context *ctx,
                            const void *input,
                            void *output,
                            size_t count,
                            tierce_type dtype,
                            int root,
                            void *stream);

// Fills `output` with this rank's share of the `input` of rank `root`. Each share has `count` elements. Other
// ranks' inputs are ignored. The root's output may be its own share of the input, but that costs a temporary
// copy of the input.
tierce_status tierce_scatter(struct tierce_context *ctx,
                             const void *input,
                             void *output,
                             size_t count,
                             tierce_type dtype,
                             int root,
                             void *stream);

// The version of the library that has been loaded, such as "0.1.0".
const char *tierce_version(void);

// Joins the job that the launcher's variables describe, and waits for the other ranks. Without a launcher,
// the process is a job of one rank. On failure, `*ctx` is NULL.
tierce_status tierce_from_env(struct tierce_context **ctx);

// Waits for the context's started calls, and frees it. Its groups go on. NULL is ignored.
tierce_status tierce_destroy(struct tierce_context *ctx);

// Returns this process's place among the ranks, or -1 for a null context.
int tierce_rank(const struct tierce_context *ctx);

// Returns the number of ranks, or -1 for a null context.
int tierce_world_size(const struct tierce_context *ctx);

// Returns this process's place among the ranks of its node, or -1 for a null context.
int tierce_local_rank(const struct tierce_context *ctx);

// Returns the number of nodes, or -1 for a null context.
int tierce_node_count(const struct tierce_context *ctx);

// Makes a context of these ranks, in this order. Only they call it, and it waits for them.
tierce_status tierce_group(struct tierce_context *ctx,
                           const int *ranks,
                           size_t count,
                           struct tierce_context **group);

// After `TIERCE_RANK_LOST`, makes a context of the survivors, in their old order. Each of them calls it. They
// may disagree on whether the last call finished, so broadcast the state again.
tierce_status tierce_shrink(struct tierce_context *ctx,
                            struct tierce_context **survivors);

// Admits the newcomers that are waiting to join an elastic job. Every rank calls it. If there are none,
// `*larger` is NULL. Otherwise it is a context with the newcomers last, who get theirs from `tierce_from_env`.
tierce_status tierce_grow(struct tierce_context *ctx,
                          struct tierce_context **larger);

// Fails the context on every rank, with this reason. Any thread may call it, also while another one waits.
tierce_status tierce_abort(struct tierce_context *ctx,
                           const char *reason);

// Returns the context's failure if it has failed, without waiting. A stream that is held behind a failed call
// then goes on.
tierce_status tierce_check(struct tierce_context *ctx);

// Changes how long this rank's calls wait for ranks that are alive.
tierce_status tierce_set_timeout(struct tierce_context *ctx, double seconds);

// Sends `input` with tag 0. It ends only once rank `to` has received it, so ranks that send to each other must
// do so in a batch, or with `tierce_send_recv`.
tierce_status tierce_send(struct tierce_context *ctx,
                          const void *input,
                          size_t count,
                          tierce_type dtype,
                          int to,
                          void *stream);

// Fills `output` with the next message of tag 0 from rank `from`, which must have this count and type.
tierce_status tierce_recv(struct tierce_context *ctx,
                          void *output,
                          size_t count,
                          tierce_type dtype,
                          int from,
                          void *stream);

// As `tierce_send`, with a tag. Messages with the same sender, receiver and tag arrive in order.
tierce_status tierce_send_tagged(struct tierce_context *ctx,
                                 const void *input,
                                 size_t count,
                                 tierce_type dtype,
                                 int to,
                                 uint64_t tag,
                                 void *stream);

// As `tierce_recv`, with a tag. `from` may be `TIERCE_ANY_RANK`. Unless `sender` is NULL, it gets the sender's
// rank. That is known only once the call has ended, so it must be NULL in a batch or with a stream.
tierce_status tierce_recv_tagged(struct tierce_context *ctx,
                                 void *output,
                                 size_t count,
                                 tierce_type dtype,
                                 int from,
                                 uint64_t tag,
                                 int *sender,
                                 void *stream);

// A `tierce_send` and a `tierce_recv` at once, so that a ring of them cannot deadlock.
tierce_status tierce_send_recv(struct tierce_context *ctx,
                               const void *input,
                               size_t input_count,
                               int to,
                               void *output,
                               size_t output_count,
                               int from,
                               tierce_type dtype,
                               void *stream);

// Waits for at most `seconds` for a message that no receive has taken, describes it, and leaves it there.
// `from` may be `TIERCE_ANY_RANK`, and a null `tag` accepts any.
tierce_status tierce_probe(struct tierce_context *ctx,
                           int from,
                           const uint64_t *tag,
                           double seconds,
                           struct tierce_envelope *envelope);

// Says why this thread's latest failed call has failed, in UTF-8. It is never null, and stays valid until
// another call fails on this thread.
const char *tierce_last_error(void);

// Returns how many ranks are at fault in that error, and writes the first `room` of them to `ranks`.
size_t tierce_last_error_ranks(int *ranks,
                               size_t room);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TIERCE_H */
