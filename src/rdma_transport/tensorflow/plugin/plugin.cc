// What Python calls. The plug-in is this one unit, so that TensorFlow's headers are read once.
#include "ops.h"
#include "server.h"

using namespace rdma_transport;

extern "C" {

bool rt_plugin_start(const rt_table_of_functions *table, const Hooks *python)
{
    if (table->version != RT_TABLE_VERSION)
        return false;
    core = table;
    hooks = *python;
    tf::ServerFactory::Register("RDMA_TRANSPORT_SERVER", new ServerFactory);
    tf::SessionFactory::Register("RDMA_TRANSPORT_SESSION", new SessionFactory);
    return true;
}

void rt_plugin_stop()
{
    python_is_gone = true;
}

void rt_plugin_linked(Exchange *exchange, int peer)
{
    exchange->Linked(peer);
}

void rt_plugin_dialled(Exchange *exchange, const char *route, int peer, int code,
                       const char *problem)
{
    if (code == 0)
        exchange->Dialled(route, peer);
    else
        exchange->Dialled(route, Status(static_cast<absl::StatusCode>(code), problem));
}

void rt_plugin_add_engine(const char *token, rt_engine *engine)
{
    Engines::Add(token, engine);
}

void rt_plugin_count(int64_t *steps, int64_t *waiting_requests, int64_t *tensors_by_grpc)
{
    *steps = counters.steps;
    *waiting_requests = counters.waiting_requests;
    *tensors_by_grpc = counters.tensors_by_grpc;
}
}
