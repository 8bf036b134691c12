/* The sizes at which a payload changes path. A simulation shrinks them all, to reach them cheaply.
 */
#ifndef RT_BASE_SCALE_H
#define RT_BASE_SCALE_H

#ifndef RT_SCALE
#define RT_SCALE 1
#endif

#define RT_SCALED(bytes) ((bytes) / RT_SCALE)

#endif
