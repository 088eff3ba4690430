package policy_test

import (
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/mesh/policy"
	"github.com/sendling/sendling/internal/mesh/workloadpb"
)

func parse(t *testing.T, text string) *workloadpb.Authorization {
	msg := new(workloadpb.Authorization)
	if err := prototext.Unmarshal([]byte(text), msg); err != nil {
		t.Fatal(err)
	}
	return msg
}

func newEngine(t *testing.T) *policy.Engine {
	e := policy.New()
	t.Cleanup(e.Close)
	e.SetWorkload(&policy.Workload{Namespace: "ns"})
	e.Apply(nil, nil)
	return e
}

func put(e *policy.Engine, msg *workloadpb.Authorization) (rejected bool) {
	return len(e.Apply([]policy.Change{{Name: "ns/p", Authorization: msg}}, nil)) > 0
}

func conn(port uint16) policy.Connection {
	return policy.Connection{
		Source: netip.MustParseAddr("::ffff:10.0.0.1"), Destination: netip.AddrPortFrom(netip.MustParseAddr("10.0.0.2"), port), Identity: "spiffe://td/ns/a/sa/b",
	}
}

func matching(match string) string { return "groups {rules {matches {" + match + "}}}" }

func TestEvaluation(t *testing.T) {
	for _, c := range []struct {
		policy            string
		allowed, rejected bool
	}{
		{``, false, false},
		{`action: DENY`, true, false},
		{`groups {}`, true, false},
		{`groups {rules {}}`, true, false},
		{matching(``), false, false},
		{`scope: NAMESPACE namespace: "other"`, true, false},
		{`scope: WORKLOAD_SELECTOR namespace: "ns"`, true, false},
		{`dry_run: true`, true, false},
		{matching(`source_ips {address: "\x0a\0\0\0" length: 8} not_service_accounts {namespace: "a" service_account: "c"}`), true, false},
		{matching(`namespaces {exact: "a"} not_destination_ips {address: "\x0a\0\0\x02" length: 32}`), false, false},
		{`action: 7`, false, true},
		{`scope: 7 groups {}`, false, true},
		{`extensions {} groups {}`, false, true},
		{`action: DENY extensions {}`, false, true},
		{matching(`destination_ports: 80 extensions {}`), false, true},
		{matching(`destination_ports: 65616`), false, true},
		{matching(`not_principals {}`), false, true},
		{matching(`extensions {}`) + matching(`destination_ports: 80`), true, true},
		{`action: DENY ` + matching(`extensions {}`), false, true},
		{`action: DENY ` + matching(`source_ips {address: "x"}`), false, true},
		{`action: DENY ` + matching(`destination_ports: 81 extensions {}`), true, true},
	} {
		e := newEngine(t)
		if rejected, v := put(e, parse(t, c.policy)), e.Check(conn(80)); rejected != c.rejected || v.Allowed != c.allowed {
			t.Errorf("%s: rejected = %v, verdict = %v", c.policy, rejected, v)
		}
	}
}

func TestUnknownFieldsRefuseAtEveryDepth(t *testing.T) {
	for _, text := range []string{matching(`principals {prefix: "td/"}`), `action: DENY ` + matching(`principals {prefix: "other/"}`)} {
		for depth := range 5 {
			e, msg := newEngine(t), parse(t, text)
			if put(e, msg); !e.Check(conn(80)).Allowed {
				t.Fatalf("%s refuses as it is", text)
			}
			rules := msg.GetGroups()[0].GetRules()[0]
			match := rules.GetMatches()[0]
			[]proto.Message{msg, msg.GetGroups()[0], rules, match, match.GetPrincipals()[0]}[depth].ProtoReflect().SetUnknown([]byte{0xf8, 0x01, 0x01})
			// A new field of a match can only narrow it, so one that already misses still does.
			narrows := depth == 3 && msg.GetAction() == workloadpb.Authorization_DENY
			if rejected, v := put(e, msg), e.Check(conn(80)); !rejected || v.Allowed != narrows {
				t.Errorf("%s, depth %d: rejected = %v, verdict = %v", text, depth, rejected, v)
			}
		}
	}
}

func TestOpenConnectionsAreRechecked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := newEngine(t)
		var cuts [3]atomic.Int32
		var releases [3]func()
		for port := range uint16(3) {
			_, releases[port] = e.Admit(conn(port), func(policy.Verdict) { cuts[port].Add(1) })
		}
		expect := func(when string, want [3]int32) {
			t.Helper()
			synctest.Wait()
			if got := [3]int32{cuts[0].Load(), cuts[1].Load(), cuts[2].Load()}; got != want {
				t.Errorf("cuts %s = %v, want %v", when, got, want)
			}
		}
		releases[2]()
		e.SetWorkload(&policy.Workload{Namespace: "ns", Policies: []string{"ns/p"}})
		if v := e.Check(conn(0)); v.Allowed || v.Reason != policy.PolicyMissing || v.Policy != "ns/p" {
			t.Errorf("while a listed policy is missing: %v", v)
		}
		time.Sleep(policy.Grace - 1)
		expect("within the grace period", [3]int32{})
		put(e, parse(t, `scope: WORKLOAD_SELECTOR `+matching(`destination_ports: 1`)))
		time.Sleep(time.Hour)
		expect("once it has come", [3]int32{1, 0, 0})
		e.Apply(nil, []string{"ns/p"})
		time.Sleep(policy.Grace)
		expect("once it stays missing", [3]int32{1, 1, 0})
	})
}

func TestNoChangeSlipsPastAdmission(t *testing.T) {
	denyAll := parse(t, ``)
	for range 200 {
		e := newEngine(t)
		var open atomic.Int32
		var all sync.WaitGroup
		all.Go(func() {
			for range 1000 {
				if v, _ := e.Admit(conn(80), func(policy.Verdict) { open.Add(-1) }); !v.Allowed {
					return
				}
				open.Add(1)
			}
		})
		all.Go(func() { put(e, denyAll) })
		if all.Wait(); open.Load() != 0 {
			t.Fatalf("%d connections outlived the policy", open.Load())
		}
	}
}
