package runtimekeys

import "testing"

func TestOnlyKeysWithoutEffectAreWarnedOf(t *testing.T) {
	for key, warned := range map[string]bool{
		"fault.http.abort.abort_percent":      false,
		"fault.http.shop.abort.abort_percent": true,
		"ratelimit.http_filter_enabled":       false,
		"ratelimit.login.http_filter_enabled": false,
		"ratelimit.tcp_filter_enforcing":      false,
		"tracing.global_enabled":              false,
		"upstream.healthy_panic_threshold":    true,
	} {
		if got := replacement(key) != ""; got != warned {
			t.Errorf("%s is warned of: %v, want %v", key, got, warned)
		}
	}
}
