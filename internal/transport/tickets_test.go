package transport

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sendling/sendling/internal/devca"
)

func ticketKeys(letters string) string {
	var keys string
	for _, letter := range letters {
		keys += fmt.Sprintf("keys {inline_string: %q}", strings.Repeat(string(letter), 80))
	}
	return "session_ticket_keys {" + keys + "} "
}

func TestSharedTicketKeys(t *testing.T) {
	eachVersion(t, func(t *testing.T, version uint16) {
		ca := must(devca.New("root"))
		replica := func(keys, name string, more ...string) *Server {
			return newFixture(t).server(ticketKeys(keys) + common(presenting(issue(ca, name)), strings.Join(more, " ")))
		}
		client := clientWith(issue(ca, "alice"), version)
		for i, step := range []struct {
			server      *Server
			wantResumed bool
		}{
			{replica("a", "a.test"), false}, {replica("a", "a.test"), true}, {replica("ba", "a.test"), true},
			{replica("c", "a.test"), false}, {replica("c", "other.test"), false},
			{replica("c", "a.test", validation(trusting(ca))), false},
		} {
			if got := accept(t, step.server, client).mustSucceed(t).DidResume; got != step.wantResumed {
				t.Errorf("step %d: resumed = %v", i, got)
			}
		}
		if o := accept(t, replica("c", "a.test", validation(trusting(ca), san("DNS", "bob"))), client); o.err == nil {
			t.Error("a ticket from a laxer server let the client past the SAN matcher")
		}
	})
}

func TestATicketKeyOfTheWrongSizeIsRefused(t *testing.T) {
	f := newFixture(t)
	f.compileServer(`session_ticket_keys {keys {inline_string: "short"}}` + common(presenting(issue(must(devca.New("root")), "a.test"))))
	if got := fmt.Sprint(f.resource.Problems()); !strings.Contains(got, "has 5 bytes, and must have 80") {
		t.Errorf("problems = %s", got)
	}
}

func TestSessionTimeoutCountsFromTheFullHandshake(t *testing.T) {
	eachVersion(t, func(t *testing.T, version uint16) {
		srv := newFixture(t).server("session_timeout {seconds: 100}" + common(presenting(issue(must(devca.New("root")), "a.test"))))
		synctest.Test(t, func(t *testing.T) {
			client := clientWith(nil, version)
			for i, want := range []bool{false, true, false, true} {
				if got := accept(t, srv, client).mustSucceed(t).DidResume; got != want {
					t.Errorf("after %d minutes: resumed = %v", i, got)
				}
				time.Sleep(time.Minute)
			}
		})
	})
}
