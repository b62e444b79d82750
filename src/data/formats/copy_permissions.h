/* copy_permissions.h: keeps a copy of users' data from being more open than the files that it came from. */
#ifndef KL_DATA_FORMATS_COPY_PERMISSIONS_H
#define KL_DATA_FORMATS_COPY_PERMISSIONS_H

#include <sys/types.h>

#include "base/fs.h"

/* Says who besides its owner may read a copy. */
typedef struct {
    enum { KL_READERS_OWNER, KL_READERS_GROUP, KL_READERS_EVERYONE } readers;
    gid_t group;       /* These two are for KL_READERS_GROUP. */
    bool group_writes; /* The group may also write all the files. */
} kl_permissions;

#define KL_UNRESTRICTED ((kl_permissions){.readers = KL_READERS_EVERYONE})

/* Narrows *permissions to those who can read all of the files, for a copy at or under `destination`,
 * which need not exist yet. It goes by the modes, groups and ACLs of the files and of the folders above them,
 * except folders that are above the destination too. A file that cannot be examined counts as private. */
void kl_permissions_narrow(kl_permissions *permissions, const kl_strings *files, const char *destination);

/* Takes from a new file or folder whatever exceeds the permissions, and never adds to what the umask gave it.
 * Make a file in a private folder until this is done: whoever has opened it can go on reading it. */
kl_code kl_permissions_apply(kl_permissions permissions, const char *path, kl_error *err);

/* Makes a folder that only its owner can enter. It must not exist. */
kl_code kl_private_folder_make(const char *path, kl_error *err);

#endif
