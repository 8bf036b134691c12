/* Runs the payload layer's tasks. These never hold the lock, unless they say so. */
#ifndef RT_WORKER_TASK_H
#define RT_WORKER_TASK_H

#include "payload/payload.h"

/* What is mapped here of peers' memory. Only the GPU thread uses it. */
typedef struct rt_imports {
    rt_list all;
    int count;
} rt_imports;

/* task.c. `imports` is NULL for the host's tasks. */
void rt_task_run(rt_task *task, rt_imports *imports);
void rt_memory_release(rt_memory *memory, rt_imports *imports, double lease);

/* imports.c */
/* For RT_TASK_MAP_CHUNK and RT_TASK_IMPORT. */
rt_status rt_import_open(rt_imports *imports, rt_task *task);
void rt_import_release(rt_imports *imports, rt_import *import, double lease);
/* With the lock: notes which are from links that have ended. */
void rt_imports_mark(rt_imports *imports, const rt_mover *mover);
/* Closes those that are due, and returns when to look again. */
double rt_imports_trim(rt_imports *imports, double now);

#endif
