package tokentext

import (
	"encoding/base64"
	"testing"
	"time"
)

func TestExpiry(t *testing.T) {
	jwt := func(claims string) string {
		return "e30." + base64.RawURLEncoding.EncodeToString([]byte(claims)) + ".c2ln"
	}
	for token, want := range map[string]time.Time{
		jwt(`{"exp":60}`):             time.Unix(60, 0),
		jwt(`{"exp":60.5}`):           time.Unix(60, 0),
		"Bearer " + jwt(`{"exp":60}`): time.Unix(60, 0),
		jwt(`{"exp":"60"}`):           {},
		jwt(`{"exp":1e300}`):          {},
		jwt(`{}`):                     {},
		"a.!.c":                       {},
		"opaque":                      {},
	} {
		if got := Expiry(token); !got.Equal(want) {
			t.Errorf("Expiry(%q) = %v, want %v", token, got, want)
		}
	}
}
