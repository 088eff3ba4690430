package xds

import (
	"time"

	"google.golang.org/protobuf/proto"
)

// lease is an accepted resource that has a time to live.
type lease struct {
	message proto.Message
	ends    time.Time
	expired bool
}

// renewLeases records accepted resources and heartbeats. One without a time to live ends its lease.
func (sub *Subscription) renewLeases(resources []Resource) {
	for _, resource := range resources {
		if held := sub.leases[resource.Name]; held != nil && resource.Message == nil {
			resource.Message = held.message
		}
		if resource.TTL == nil {
			delete(sub.leases, resource.Name)
		} else {
			sub.leases[resource.Name] = &lease{message: resource.Message, ends: time.Now().Add(*resource.TTL)}
		}
	}
	sub.reviewLeases()
}

// reviewLeases expires the leases that have ended, and sets the timer for the next.
func (sub *Subscription) reviewLeases() {
	var next time.Duration
	for name, lease := range sub.leases {
		switch left := time.Until(lease.ends); {
		case lease.expired:
		case left <= 0:
			lease.expired = true
			sub.watch.Consumer.Expired(name)
		case next == 0 || left < next:
			next = left
		}
	}
	if next > 0 && sub.expiry != nil {
		sub.expiry.Reset(next)
	}
}

func (sub *Subscription) anyExpired() bool {
	for _, lease := range sub.leases {
		if lease.expired {
			return true
		}
	}
	return false
}

func (sub *Subscription) startExpiry() {
	sub.mu.Lock()
	defer sub.mu.Unlock()
	sub.expiry = time.AfterFunc(0, func() {
		sub.mu.Lock()
		defer sub.mu.Unlock()
		if sub.expiry != nil {
			sub.reviewLeases()
		}
	})
}

func (sub *Subscription) stopExpiry() {
	sub.mu.Lock()
	defer sub.mu.Unlock()
	sub.expiry.Stop()
	sub.expiry = nil
}
