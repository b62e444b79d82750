/* Which checkpoints a job keeps. */
#include <stdio.h>

#include "checkpoint/catalog.h"
#include "support/check.h"
#include "support/master_fixture.h"

/* Writes a whole checkpoint of the fixture's last commit, in a generation of its own. */
static kl_manifest save(master_fixture *f, const kl_catalog *catalog) {
    kl_storage *storage = &f->store.storage;
    kl_manifest manifest = {.name = kl_checkpoint_name_of(++f->generation, f->commit.step),
                            .step = f->commit.step};
    kl_manifest_file file = {kl_checkpoint_file_of(manifest.name.text, 0), .size_bytes = 1};
    kl_error err;
    kl_commit_write(&manifest.commit, &f->commit);
    sim_push(&manifest.files, file);
    for (uint32_t p = 0; p < catalog->spec->partitions.count; p++)
        sim_push(&manifest.extents, (kl_extent){.partition = p, .whole = true, .size_bytes = 1});
    assert_ok(kl_storage_put(storage, kl_checkpoint_key(file.name.text).text, "w", 1, KL_PUT_DURABLE, &err));
    assert_ok(kl_manifest_write(storage, catalog, &manifest, &err));
    return manifest;
}

/* The verdict amends the best step, and so does each later snapshot of it. Each may get a checkpoint. */
static void test_the_best_outlives_later_checkpoints_of_its_own_step(void **state) {
    (void)state;
    master_fixture *f = fixture_open((kl_job){0});
    kl_storage *storage = &f->store.storage;
    kl_catalog catalog = {7, f->ctx.spec};
    kl_validation *validation = &f->commit.validation;
    kl_error err;
    f->commit.step = 10;
    kl_manifest older = save(f, &catalog), best;
    *validation = (kl_validation){.step = 10, .best_step = 10};
    snprintf(validation->best_checkpoint, sizeof validation->best_checkpoint, "%s", older.name.text);
    for (int i = 0; i < 6; i++) {
        f->commit.revision++;
        f->commit.step += i >= 3;
        kl_manifest newer = save(f, &catalog);
        assert_ok(kl_catalog_tidy(storage, &catalog, &newer, &older, true, &err));
        assert_ok(kl_catalog_best(storage, &catalog, &newer, &best, &err));
        assert_string_equal(best.name.text, i < 3 ? newer.name.text : validation->best_checkpoint);
        kl_manifest_free(&best);
        kl_manifest_free(&older);
        older = newer;
    }
    kl_strings names = {0};
    assert_ok(kl_catalog_list(storage, &names, &err));
    assert_int_equal(names.count, 3);
    kl_strings_free(&names);
    kl_manifest_free(&older);
    fixture_close(f);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_best_outlives_later_checkpoints_of_its_own_step),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
