/* What a master stores in the control record, and what its successor makes of it. */
#include "support/check.h"

#include <string.h>

#include "job/job_dir.h"
#include "master/master.h"
#include "support/master_fixture.h"

enum { SECOND_US = 1000000 };

static kl_controller *open_controller(master_fixture *f, uint32_t term, uint32_t workers) {
    kl_controller *controller = &f->ctx.control;
    *controller = (kl_controller){0};
    f->ctx.config.self.term = term;
    f->ctx.config.policy.workers = workers;
    kl_controller_open(controller, &f->io, &f->store.storage, &f->ctx.config);
    return controller;
}

static void store(master_fixture *f) {
    kl_controller_store(&f->ctx.control);
    fixture_run_task(f);
}

static void decide_everything(master_fixture *f) {
    kl_controller *controller = open_controller(f, 3, 2);
    controller->record.workers = 5;
    controller->record.workers_pinned = true;
    controller->record.generation = kl_generation_first(3) + 4;
    strcpy(controller->record.strategy, "allreduce");
    strcpy(controller->record.batch_schedule, "1:8,20:16");
    kl_controller_add_faulty(controller, (kl_faulty_worker){.id = UINT64_MAX, .host = "node2"});
    store(f);
}

static void test_a_successor_keeps_decisions_only_if_it_takes_over(void **state) {
    (void)state;
    static const struct {
        const char *name;
        uint64_t gap_s;
        bool was_reset;
        uint32_t given_workers, want_workers;
        bool takes_over;
    } cases[] = {
        {"the master died", 1, false, 2, 5, true},
        {"it is given another size", 1, false, 3, 3, true},
        {"the job lay dead for long", 100, false, 2, 2, false},
        {"a supervisor began a new run", 1, true, 2, 2, false},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_error err;
        master_fixture *f = fixture_open((kl_job){0});
        decide_everything(f);
        sim_storage_lose_power(&f->store);
        if (cases[i].was_reset) assert_ok(kl_control_reset(&f->store.storage, KL_RUN_RUNNING, NULL, &err));
        f->io.wall_us += cases[i].gap_s * SECOND_US;
        uint32_t term;
        assert_ok(kl_master_last_term(&f->store.storage, &term, &err));
        assert_int_equal(term, 3);
        const kl_controller *next = open_controller(f, 4, cases[i].given_workers);
        bool kept = cases[i].takes_over;
        if (next->took_over != kept || next->record.workers != cases[i].want_workers ||
            next->record.workers_pinned != kept || kl_controller_is_faulty(next, UINT64_MAX) != kept ||
            strcmp(next->record.strategy, kept ? "allreduce" : "") != 0)
            fail_msg("%s: took_over=%d workers=%u", cases[i].name, next->took_over, next->record.workers);
        assert_string_equal(next->record.batch_schedule, "1:8,20:16");
        assert_int_equal(next->record.generation, kl_generation_first(3) + 4);
        fixture_close(f);
    }
}

static void test_a_decision_is_stored_at_once_and_nothing_else_is(void **state) {
    (void)state;
    master_fixture *f = fixture_open((kl_job){0});
    kl_controller *controller = open_controller(f, 1, 2);
    store(f);
    controller->record.batches_until = 7;
    kl_controller_store(controller);
    assert_false(controller->task.busy);
    controller->record.workers = 3;
    store(f);
    assert_int_equal(open_controller(f, 2, 2)->record.workers, 3);
    fixture_close(f);
}

static void test_a_deleted_record_is_written_again(void **state) {
    (void)state;
    kl_error err;
    master_fixture *f = fixture_open((kl_job){0});
    decide_everything(f);
    assert_ok(kl_storage_remove(&f->store.storage, KL_CONTROL_FILE, &err));
    f->io.now_us += SECOND_US;
    store(f);
    assert_int_equal(open_controller(f, 4, 2)->record.workers, 5);
    fixture_close(f);
}

static void test_a_deposed_master_leaves_its_successors_record(void **state) {
    (void)state;
    kl_error err;
    kl_control stored;
    master_fixture *f = fixture_open((kl_job){0});
    decide_everything(f);
    open_controller(f, 2, 9);
    store(f);
    assert_ok(kl_control_read(&f->store.storage, &stored, &err));
    assert_int_equal(stored.master.term, 3);
    assert_int_equal(stored.workers, 5);
    fixture_close(f);
}

static void test_the_status_counts_only_where_there_is_no_record(void **state) {
    (void)state;
    static const char status[] = "{\"state\": \"stopped\", \"batch_schedule\": \"1:8,9:24\","
                                 " \"master\": {\"term\": 12, \"batches_until\": 30}}";
    kl_error err;
    uint32_t term;
    master_fixture *f = fixture_open((kl_job){0});
    assert_ok(kl_storage_put(&f->store.storage, KL_STATUS_FILE, status, strlen(status), KL_PUT_REPORT, &err));
    assert_ok(kl_master_last_term(&f->store.storage, &term, &err));
    assert_int_equal(term, 12);
    kl_controller *controller = open_controller(f, 13, 2);
    assert_false(controller->took_over);
    assert_string_equal(controller->record.batch_schedule, "1:8,9:24");
    assert_int_equal(controller->record.batches_until, 30);

    strcpy(controller->record.batch_schedule, "1:8");
    store(f);
    assert_string_equal(open_controller(f, 14, 2)->record.batch_schedule, "1:8");
    fixture_close(f);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_successor_keeps_decisions_only_if_it_takes_over),
        cmocka_unit_test(test_a_decision_is_stored_at_once_and_nothing_else_is),
        cmocka_unit_test(test_a_deleted_record_is_written_again),
        cmocka_unit_test(test_a_deposed_master_leaves_its_successors_record),
        cmocka_unit_test(test_the_status_counts_only_where_there_is_no_record),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
