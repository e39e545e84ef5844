// Compiled with the installed jaxlib's header. It checks convtune's own declarations against that
// header, and lets XLA's CPU call the GPU's handler, with a stream and a device.
#include "python/xla.h"

#include <cstddef>

#include "xla/ffi/api/c_api.h"

using Pair = xla::Request<xla::Work>;
using Pointer = xla::Request<void*>;
using Number = xla::Request<int>;
using XLA_FFI_AnyExtension = decltype(XLA_FFI_Metadata_Extension::extension_base);  // names vary

#define SAME(Ours, ours, Theirs, theirs)                                         \
    static_assert(offsetof(Ours, ours) == offsetof(XLA_FFI_##Theirs, theirs) && \
                  sizeof(Ours::ours) == sizeof(XLA_FFI_##Theirs::theirs))

static_assert(XLA_FFI_API_MAJOR == 0 && xla::ASKS_FOR_METADATA == XLA_FFI_Extension_Metadata);
static_assert(xla::UNKNOWN_ERROR == XLA_FFI_Error_Code_UNKNOWN);
static_assert(xla::OUT_OF_MEMORY == XLA_FFI_Error_Code_RESOURCE_EXHAUSTED);
SAME(xla::Extension, kind, AnyExtension, type);
SAME(xla::Extension, metadata, Metadata_Extension, metadata);
SAME(xla::Version, major, Api_Version, major_version);
SAME(xla::Version, minor, Api_Version, minor_version);
SAME(xla::Metadata, version, Metadata, api_version);
SAME(xla::Metadata, traits, Metadata, traits);
SAME(xla::Buffer, data, Buffer, data);
SAME(xla::Buffers, items, Args, args);
SAME(xla::Buffers, items, Rets, rets);
SAME(xla::Text, length, ByteSpan, len);
SAME(xla::Attributes, values, Attrs, attrs);
SAME(xla::Complaint, message, Error_Create_Args, message);
SAME(xla::Complaint, code, Error_Create_Args, errc);
SAME(Pointer, subject, Error_Destroy_Args, error);
SAME(Pointer, subject, Stream_Get_Args, ctx);
SAME(Pointer, first, Stream_Get_Args, stream);
SAME(Number, first, DeviceOrdinal_Get_Args, device_ordinal);
SAME(Pair, first, ThreadPool_Schedule_Args, task);
SAME(Pair, second, ThreadPool_Schedule_Args, data);
SAME(xla::Api, version, Api, api_version);
SAME(xla::Api, new_error, Api, XLA_FFI_Error_Create);
SAME(xla::Api, drop_error, Api, XLA_FFI_Error_Destroy);
SAME(xla::Api, stream, Api, XLA_FFI_Stream_Get);
SAME(xla::Api, schedule, Api, XLA_FFI_ThreadPool_Schedule);
SAME(xla::Api, device, Api, XLA_FFI_DeviceOrdinal_Get);
SAME(xla::Call, head.extension, CallFrame, extension_start);
SAME(xla::Call, api, CallFrame, api);
SAME(xla::Call, context, CallFrame, ctx);
SAME(xla::Call, operands, CallFrame, args);
SAME(xla::Call, results, CallFrame, rets);
SAME(xla::Call, attributes, CallFrame, attrs);

void use_pool(OtherPool) {}  // the extension hides its own

extern "C" {

XLA_FFI_Handler* handler;
void* stream;
int device;

XLA_FFI_Error* as_gpu(XLA_FFI_CallFrame* given) {
    XLA_FFI_CallFrame frame = *given;
    XLA_FFI_Api api = *given->api;
    api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* asked) -> XLA_FFI_Error* {
        return asked->stream = stream, nullptr;
    };
    api.XLA_FFI_DeviceOrdinal_Get = [](XLA_FFI_DeviceOrdinal_Get_Args* asked) -> XLA_FFI_Error* {
        return asked->device_ordinal = device, nullptr;
    };
    frame.api = &api;
    return handler(&frame);
}
}
