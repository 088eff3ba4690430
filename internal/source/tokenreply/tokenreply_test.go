package tokenreply

import (
	"strings"
	"testing"
	"time"
)

func TestEverySpellingOfAnExpiry(t *testing.T) {
	requested := time.Date(2031, 3, 4, 13, 0, 0, 0, time.UTC)
	for _, reply := range []string{
		`{"access_token": "t", "expires_in": 3600}`,
		`{"access_token": "t", "expires_in": "3600", "expires_on": ""}`,
		`{"access_token": "t", "expires_in": "86400", "expires_on": "1930399200"}`,
		`{"access_token": "t", "expires_in": 3600, "expires_at": 1930399200000}`,
		`{"access_token": "t", "expires_on": 1930399200}`,
		`{"access_token": "t", "expires_on": "2031-03-04T15:00:00+01:00"}`,
		`{"access_token": "t", "expires_on": "03/04/2031 14:00:00"}`,
		`{"access_token": "t", "expires_on": "03/04/2031 14:00:00 +00:00"}`,
		`{"access_token": "t", "expires_on": "3/4/2031 2:00:00 PM +00:00"}`,
		`{"access_token": "t", "expires_on": "2031-03-04 14:00:00"}`,
		`{"token": "t", "expires_at": "2031-03-04T14:00:00Z"}`,
		`{"accessToken": "t", "expireTime": "2031-03-04T14:00:00Z"}`,
		`{"status": {"token": "t", "expirationTimestamp": "2031-03-04T14:00:00Z"}}`,
		`{"lease_duration": 0, "auth": {"client_token": "t", "lease_duration": 3600}}`,
	} {
		value, err := Parse([]byte(reply), "", requested)
		if err != nil || value.Text() != "t" || !value.Expires().Equal(requested.Add(time.Hour)) {
			t.Errorf("%s: error %v, or the wrong token or expiry", reply, err)
		}
	}
}

func TestANamedField(t *testing.T) {
	now := time.Now()
	value, err := Parse([]byte(`{"token": "other", "expires_in": 60, "a": {"b": "t"}}`), "a.b", now)
	if err != nil || value.Text() != "t" || !value.Expires().Equal(now.Add(time.Minute)) {
		t.Errorf("error %v, or the wrong token or expiry", err)
	}
}

func TestRepliesThatAreRefused(t *testing.T) {
	for reply, want := range map[string]string{
		`["hunter2"]`:           "not a JSON object",
		`null`:                  "not a JSON object",
		`{"secret": "hunter2"}`: "json_field",
		`{"token": 5}`:          "json_field",
		`{"token": "t", "expires_in": "hunter2"}`:     "expires_in cannot be read",
		`{"token": "t", "expires_in": "NaN"}`:         "expires_in cannot be read",
		`{"token": "t", "expires_at": 1930399200000}`: "expires_at cannot be read",
	} {
		if _, err := Parse([]byte(reply), "", time.Now()); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v, want %q", reply, err, want)
		}
	}
}
