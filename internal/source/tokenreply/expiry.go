package tokenreply

import (
	"cmp"
	"fmt"
	"math"
	"strconv"
	"time"
)

// expiry returns the earliest end that o states, or the zero time. The earliest is the safe
// one: Azure counts expires_in from when a cached token was issued.
func (o Object) expiry(requested time.Time) (earliest time.Time, err error) {
	after := func(text string) (time.Time, bool) {
		const century = 100 * 365 * 24 * 3600
		seconds, ok := number(text)
		return requested.Add(time.Duration(min(max(seconds, 0), century) * float64(time.Second))), ok
	}
	for _, spelling := range []struct {
		name string
		read func(string) (time.Time, bool)
	}{
		{"expires_on", instant}, {"expires_at", instant}, {"expireTime", instant}, {"expirationTimestamp", instant},
		{"expires_in", after}, {"lease_duration", after},
	} {
		text := cmp.Or(o.Text(spelling.name), string(o[spelling.name]))
		// Vault gives a lease of zero to what never ends.
		if text == "" || text == `""` || text == "null" || spelling.name == "lease_duration" && text == "0" {
			continue
		}
		if at, ok := spelling.read(text); !ok {
			err = fmt.Errorf("its %s cannot be read as a time", spelling.name)
		} else if earliest.IsZero() || at.Before(earliest) {
			earliest = at
		}
	}
	if earliest.IsZero() {
		return earliest, err
	}
	return earliest, nil
}

func number(text string) (float64, bool) {
	n, err := strconv.ParseFloat(text, 64)
	return n, err == nil && !math.IsNaN(n) && !math.IsInf(n, 0)
}

func instant(text string) (time.Time, bool) {
	const year10000 = 253402300800
	if seconds, ok := number(text); ok {
		// Anything later is in milliseconds or finer, and must not pass for an endless life.
		return time.Unix(int64(seconds), 0), seconds >= 0 && seconds < year10000
	}
	if at, err := time.Parse(time.RFC3339, text); err == nil {
		return at, true
	}
	for _, layout := range []string{"1/2/2006 15:04:05", "1/2/2006 3:04:05 PM", time.DateTime} {
		for _, zone := range []string{"", " Z07:00"} {
			if at, err := time.Parse(layout+zone, text); err == nil {
				return at, true
			}
		}
	}
	return time.Time{}, false
}
