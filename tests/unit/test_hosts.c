#include <stdio.h>
#include <string.h>

#include "base/json.h"
#include "placement/hosts.h"
#include "support/check.h"

static kl_code parse(const char *text, kl_hosts *hosts, kl_error *err) {
    return kl_hosts_parse((kl_span){(const uint8_t *)text, strlen(text)}, "f", hosts, err);
}

static void test_lists(void **state) {
    (void)state;
    static const struct {
        const char *name, *text, *want;
    } cases[] = {
        {"lines", "a\nb:22\n", "a:0*1 b:22*1 "},
        {"commas and blanks", " a, b  a", "a:0*1 b:0*1 a:0*1 "},
        {"from Windows", "\xef\xbb\xbf# nodes: two\r\nx\r\n\r\ny # {old}\r\n", "x:0*1 y:0*1 "},
        {"MPI's slots", "a slots=4\nb", "a:0*4 b:0*1 "},
        {"IPv6", "::1 [fd00::2]:7 fd0a::", "::1:0*1 fd00::2:7*1 fd0a:::0*1 "},
        {"a user", "ann@a", "a:0*1 "},
        {"a lone node is chief", "nodes:\n- address: localhost\n  gpus:\n", "localhost:0*1 "},
        {"JSON", "{\"nodes\":[{\"address\":\"a\"}]}", "a:0*1 "},
        {"the chief comes first", "nodes: [{address: a}, {address: b}, {address: c, chief: yes}]",
         "c:0*1 a:0*1 b:0*1 "},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_hosts hosts;
        kl_error err;
        kl_buf got = {0};
        if (parse(cases[i].text, &hosts, &err)) fail_msg("%s: %s", cases[i].name, err.text);
        for (const kl_host *h = hosts.list.at; h < hosts.list.at + hosts.list.count; h++)
            kl_buf_printf(&got, "%s:%d*%u ", h->address.host, h->address.port, h->slots);
        assert_string_equal((char *)got.data, cases[i].want);
        kl_buf_free(&got);
        kl_hosts_free(&hosts);
    }
}

static void test_autodist_settings(void **state) {
    (void)state;
    kl_hosts hosts;
    kl_error err;
    assert_ok(parse("nodes:\n"
                    "  - {address: 10.0.0.10, gpus: [0, 1], ssh_config: far, network_bandwidth: 2.5}\n"
                    "  - {address: 10.0.0.1, cpus: [0], chief: true}\n"
                    "ssh:\n"
                    "  far: {username: ann, port: 2222, key_file: /k, python_venv: . v/bin/activate,\n"
                    "        shared_envs: {THREADS: 4, NAME: x y}}\n",
                    &hosts, &err));
    const kl_host *chief = &hosts.list.at[0], *other = &hosts.list.at[1];
    assert_true(chief->cpus == 1 && chief->gigabits == 0 && !chief->ssh.user && !chief->ssh.port);
    assert_true(other->gpus == 2 && other->gigabits == 2.5 && other->ssh.port == 2222);
    assert_string_equal(other->ssh.user, "ann");
    assert_string_equal(other->ssh.key_file, "/k");
    assert_string_equal(other->ssh.prelude, ". v/bin/activate");
    assert_string_equal(kl_json_get_text(other->ssh.environment, "THREADS"), "4");
    assert_string_equal(kl_json_get_text(other->ssh.environment, "NAME"), "x y");
    kl_hosts_free(&hosts);
}

static void test_mistakes(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"", "f names no host"},
        {"# a\n", "f names no host"},
        {"a\nb:port", "f:2: 'b:port' is no address"},
        {"-oOption", "is no host name"},
        {"a;b", "is no address"},
        {"-l@a", "is no user name"},
        {"a\nslots=2", "f:2: 'slots=2' is not understood"},
        {"a slots=0", "from 1 to 4096"},
        {"a slots=4096 b", "over the limit"},
        {"node: []", "did you mean 'nodes'"},
        {"nodes: []", "names no host"},
        {"nodes: [a]", "node 1: a mapping"},
        {"nodes: [{gpus: [0]}]", "node 1: address is missing"},
        {"nodes: [{address: a, gpus: 2}]", "gpus must be a list"},
        {"nodes: [{address: a, gpus: [x]}]", "must list indices"},
        {"nodes: [{address: a, network_bandwidth: 0}]", "above 0"},
        {"nodes: [{address: a}, {address: b}]", "and 0 do"},
        {"nodes: [{address: a, chief: true}, {address: b, chief: true}]", "and 2 do"},
        {"nodes: [{address: a, chief: true}, {address: a}]", "two nodes"},
        {"nodes: [{address: localhost, chief: true}, {address: b}]", "loopback"},
        {"nodes: [{address: a, ssh_config: g}]", "ssh_config g: there is no such group"},
        {"{nodes: [{address: a, ssh_config: g}], ssh: {g: {port: 0}}}", "port must be"},
        {"{nodes: [{address: a, ssh_config: g}], ssh: {g: {shared_envs: {A: yes}}}}", "A in quotes"},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_hosts hosts;
        kl_error err;
        if (parse(cases[i][0], &hosts, &err) != KL_EINVAL) fail_msg("'%s' is not refused", cases[i][0]);
        assert_contains(err.text, cases[i][1]);
        kl_hosts_free(&hosts);
    }
}

static void test_file_or_list(void **state) {
    kl_path path = kl_path_of("%s/hosts", (char *)*state);
    kl_hosts hosts;
    kl_error err;
    assert_int_equal(kl_hosts_read(path.text, &hosts, &err), KL_EINVAL);
    assert_int_equal(kl_hosts_read("hosts.txt", &hosts, &err), KL_EINVAL);
    assert_contains(err.text, "end it with a comma");
    assert_ok(kl_fs_write(path.text, "a\nb\n", 4, false, &err));
    const char *sources[] = {path.text, "a,b"};
    for (size_t i = 0; i < KL_COUNT(sources); i++) {
        assert_ok(kl_hosts_read(sources[i], &hosts, &err));
        assert_int_equal(hosts.list.count, 2);
        kl_hosts_free(&hosts);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_lists), cmocka_unit_test(test_autodist_settings),
                                       cmocka_unit_test(test_mistakes), scratch_test(test_file_or_list)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
