package e2e

import (
	"strconv"
	"testing"
)

func TestLocalRateLimitFillsSeveralTokensAnInterval(t *testing.T) {
	t.Parallel()
	c := startProxy(t, gateway(listener{filters: []string{extension("limit", localLimitType, "stat_prefix: all, enable_retry_after_header: true",
		"filter_enabled: {default_value: {numerator: 100}}, filter_enforced: {default_value: {numerator: 100}}",
		"token_bucket: {max_tokens: 1, tokens_per_fill: 10, fill_interval: 36000s}")}}, startUpstream(t, nil).cluster(h1))).client(h1)
	if wait := must(strconv.Atoi(c.wantStatuses("/", nil, 200, 429).header.Get("retry-after")))(t); wait < 3000 || wait > 3600 {
		t.Errorf("retry-after = %d, want the rest of a tenth of the interval", wait)
	}
}
